// Biased pointers that land in other live buffers: an array in chunks that is indexed as a whole, and
// matrices in managed memory that count from 1.
//
// each: 1000 1024 25000 in-turn nodes variables
//
// case: guard-pages
// args: guarded
// flags: --alignment 1024

#include <vector>

#include "../../harness.cuh"

__global__ void fill(int *biased, int first, int count) {
    if (thread_index() < count) biased[first + thread_index()] = first;
}

__global__ void add(int *const *biased, int count) {
    int chunk = blockIdx.y;
    if (thread_index() < count) biased[chunk][chunk * count + thread_index()] += thread_index();
}

__global__ void number(double *from_one, int rows) {
    from_one[threadIdx.x + 1 + (blockIdx.x + 1) * rows] = threadIdx.x;
}

// With so many chunks, some pointers are the very start of an earlier one, which may have been freed.
void in_turn(int chunks, int count, bool is_managed, bool frees) {
    std::vector<int *> all(chunks);
    for (int *&chunk : all) CHECK(is_managed ? cudaMallocManaged(&chunk, 4 * count) : cudaMalloc(&chunk, 4 * count));
    for (int k = 0; k < chunks; k++) {
        fill<<<count / 256 + 1, 256>>>(all[k] - k * count, k * count, count);
        if (k == chunks - 1) print_digest("last", all[k], count);
        if (frees) CHECK(cudaFree(all[k]));
    }
}

// A graph's allocations, which may lie where a larger one did, and a limited pool's. Both are filled in the graph and after it.
void nodes(bool is_reused, cudaMemPool_t pool) {
    const int CHUNKS = 20, COUNT = 256;
    int *all[CHUNKS];
    auto fill_all = [&](cudaStream_t stream) {
        for (int k = 0; k < CHUNKS; k++) fill<<<1, COUNT, 0, stream>>>(all[k] - k * COUNT, k * COUNT, COUNT);
    };
    auto make = [&](cudaStream_t stream) {
        auto allocate = [&](int **chunk, size_t bytes) {
            CHECK(pool ? cudaMallocFromPoolAsync(chunk, bytes, pool, stream) : cudaMallocAsync(chunk, bytes, stream));
        };
        if (is_reused) {
            allocate(all, 1 << 16);
            fill<<<1, COUNT, 0, stream>>>(all[0], 0, COUNT);
            CHECK(cudaFreeAsync(all[0], stream));
        }
        for (int *&chunk : all) allocate(&chunk, 4 * COUNT);
        fill_all(stream);
    };
    if (pool) make(0);
    else replay(instantiate(capture(make)));
    fill_all(0);
    print_digest("last", all[CHUNKS - 1], COUNT);
    for (int *chunk : all) CHECK(cudaFree(chunk));
}

__device__ int FIRST[128], SECOND[128], THIRD[128];

// Each is reached from the very start of each other one.
void variables() {
    int *all[3];
    for (int k = 0; k < 3; k++) CHECK(cudaGetSymbolAddress((void **)&all[k], k == 0 ? FIRST : k == 1 ? SECOND : THIRD));
    for (int *from : all) {
        for (int *chunk : all) fill<<<1, 128>>>(from, chunk - from, 128);
    }
    printf("%d\n", read_back(all[2] + 127));
}

// Each is reached from the very start of the earlier ones in its 2 MiB, of which a third have been freed.
void guarded(int count) {
    std::vector<int *> all(700);
    for (int *&chunk : all) CHECK(cudaMalloc(&chunk, 4 * count));
    for (int k = 600; k < 700; k += 3) CHECK(cudaFree(all[k]));
    for (int k = 602; k < 700; k += 3) {
        fill<<<count / 256, 256>>>(all[k], 0, count);
        for (int from = 500; from < k; from++) {
            if ((uintptr_t(all[from]) ^ uintptr_t(all[k])) >> 21) continue;
            fill<<<count / 256, 256>>>(all[from], all[k] - all[from], count);
            REQUIRE(read_back(all[k] + count - 1) == all[k] - all[from]);
        }
    }
}

int main(int, char **argv) {
    if (strcmp(argv[1], "guarded") == 0) return guarded(1024), guarded(16384), puts("reached"), 0;
    if (strcmp(argv[1], "variables") == 0) return variables(), 0;
    if (strcmp(argv[1], "nodes") == 0) {
        for (bool is_reused : {false, true}) nodes(is_reused, nullptr), nodes(is_reused, new_pool(1 << 30));
        return 0;
    }
    if (strcmp(argv[1], "in-turn") == 0) {
        for (int i = 0; i < 300; i++) device_array<int>(1);
        for (bool frees : {true, false}) {
            for (int count : {1024, 96, 480}) in_turn(40, count, true, frees), in_turn(150, count, false, frees);
        }
        return 0;
    }
    // The first have guard pages, and the others tags.
    const int CHUNKS = 400, count = atoi(argv[1]), blocks = count / 256 + 1;
    static int *chunks[CHUNKS], *biased[CHUNKS];
    for (int *&chunk : chunks) CHECK(cudaMalloc(&chunk, count * sizeof(int)));
    for (int origin : {0, 300}) {
        for (int k = 0; k < 100; k++) {
            biased[k] = chunks[origin + k] - k * count;
            fill<<<blocks, 256>>>(biased[k], k * count, count);
        }
        add<<<dim3(blocks, 100), 256>>>(device_copy(biased, 100), count);
        for (int k : {1, 50, 99}) print_digest("chunk", chunks[origin + k], count);
    }

    double *matrices[3];
    for (double *&matrix : matrices) CHECK(cudaMallocManaged(&matrix, 200 * 200 * sizeof(double)));
    for (double *matrix : matrices) number<<<200, 200>>>(matrix - 1 - 200, 200);
    for (double *matrix : matrices) print_digest("matrix", matrix, 200 * 200);
}
