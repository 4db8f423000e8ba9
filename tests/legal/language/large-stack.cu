// A search fills 85% of a stack whose limit the program has raised. That must not take much more
// memory than CUDA's own stacks do.
//
// args: 8192
// alone: it reads how much GPU memory is free
//
// case: larger
// args: 65536
// alone: it reads how much GPU memory is free
//
// case: ptx-only
// args: 8192 any-memory
// flags: --machine-code off
// needs: source lines

#include "../../harness.cuh"

constexpr int FRAME_BYTES = 88;

__device__ __noinline__ void visit(const int *first, const int *edges, int *seen, int *order, int *count, int node) {
    seen[node] = 1;
    for (int edge = first[node]; edge < first[node + 1]; edge++) {
        if (!seen[edges[edge]]) visit(first, edges, seen, order, count, edges[edge]);
    }
    order[(*count)++] = node;
}

__global__ void search(const int *first, const int *edges, int *seen, int *order, int *count) {
    visit(first, edges, seen, order, count, 0);
}

size_t free_bytes() {
    size_t free, total;
    CHECK(cudaMemGetInfo(&free, &total));
    return free;
}

int main(int argc, char **argv) {
    // A ring, so that the search is as deep as there are nodes.
    int limit = atoi(argv[1]), nodes = limit * 85 / 100 / FRAME_BYTES;
    int *first = new int[nodes + 1], *edges = new int[nodes];
    for (int i = 0; i <= nodes; i++) first[i] = i;
    for (int i = 0; i < nodes; i++) edges[i] = (i + 1) % nodes;
    int *order = device_array<int>(nodes);
    CHECK(cudaDeviceSetLimit(cudaLimitStackSize, limit));
    size_t before = free_bytes();
    search<<<1, 1>>>(device_copy(first, nodes + 1), device_copy(edges, nodes), device_array<int>(nodes), order,
                     device_array<int>(1));
    print_digest("order", order, nodes);
    REQUIRE(argc > 2 || free_bytes() + (1 << 30) > before);
}
