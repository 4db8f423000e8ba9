// Biased pointers that lie in a graph's or a pool's other blocks, in freed ones, or where shared and local memory do.

#include <algorithm>
#include <vector>

#include "../../harness.cuh"
#include "../../stall.cuh"

__global__ void passed(int *biased, long origin) { biased[origin + threadIdx.x] = threadIdx.x; }

__global__ void narrow(int *biased, int origin) { biased[origin + int(threadIdx.x)] += 7; }

__global__ void keep(int **slot, int *biased) { *slot = biased; }

__global__ void loaded(int *const *slot, long origin) { (*slot)[origin + threadIdx.x] *= 3; }

__global__ void add(int *sum, const int *values) { atomicAdd(sum, values[threadIdx.x]); }

__global__ void find_windows(uintptr_t *addresses) {
    __shared__ volatile int in_shared[8];
    volatile int in_local[8];
    in_shared[threadIdx.x] = in_local[threadIdx.x] = 0;
    addresses[0] = uintptr_t(in_shared), addresses[1] = uintptr_t(in_local);
}

int *sum, **slot;

// Uses `values` through a pointer that lies at `place`.
void reach(int *values, int *place, cudaStream_t stream) {
    long origin = values - place;
    passed<<<1, 32, 0, stream>>>(place, origin);
    if (origin == int(origin)) narrow<<<1, 32, 0, stream>>>(place, origin);
    else narrow<<<1, 32, 0, stream>>>(values, 0);
    keep<<<1, 1, 0, stream>>>(slot, place);
    loaded<<<1, 32, 0, stream>>>(slot, origin);
    add<<<1, 32, 0, stream>>>(sum, values);
}

int *allocate(size_t size, cudaStream_t stream) {
    int *scratch;
    CHECK(cudaMallocAsync(&scratch, size, stream));
    return scratch;
}

// The later nodes have the addresses of the first two: of only one, or of both.
void among_nodes(size_t later_size, bool is_freed_early) {
    cudaGraph_t graph = capture([&](cudaStream_t stream) {
        stall<<<1, 1, 0, stream>>>(100);
        int *first = allocate(9120, stream), *second = allocate(10000, stream);
        reach(first, second + 100, stream);
        if (is_freed_early) CHECK(cudaFreeAsync(first, stream));
        reach(second, first + 100, stream);
        if (!is_freed_early) CHECK(cudaFreeAsync(first, stream));
        CHECK(cudaFreeAsync(second, stream));
        CHECK(cudaFreeAsync(allocate(later_size, stream), stream));
    });
    cudaGraphExec_t executable = instantiate(graph);
    replay(executable);
    // The second time, its kernels outlast the graph.
    CHECK(cudaGraphLaunch(executable, 0));
    CHECK(cudaGraphExecDestroy(executable));
    CHECK(cudaGraphDestroy(graph));
    printf("%d\n", read_back(sum));
}

// A later block of a pool that CUDA serves covers both, while the kernels are still queued.
void in_exportable_pool() {
    cudaMemPool_t pool = new_pool(0, true);
    cudaStream_t stream = new_stream();
    // The second round has no kernel to load, which would wait.
    for (int round = 0; round < 2; round++) {
        int *blocks[3];
        stall<<<1, 1, 0, stream>>>(100);
        for (int i : {0, 1}) CHECK(cudaMallocFromPoolAsync(blocks + i, 10000, pool, stream));
        reach(blocks[1], blocks[0] + 100, stream);
        for (int i : {0, 1}) CHECK(cudaFreeAsync(blocks[i], stream));
        CHECK(cudaMallocFromPoolAsync(blocks + 2, 30000, pool, stream));
        CHECK(cudaFreeAsync(blocks[2], stream));
        finish();
    }
}

// Each pointer is the very start of a freed block. Of so many blocks, neighbours by address share a tag.
void at_freed_blocks() {
    std::vector<int *> blocks(2000);
    for (int *&block : blocks) CHECK(cudaMalloc(&block, 1000));
    std::sort(blocks.begin(), blocks.end());
    for (size_t i = 1; i + 1 < blocks.size(); i += 20) {
        CHECK(cudaFree(blocks[i]));
        for (int *values : {blocks[i - 1], blocks[i + 1]}) {
            passed<<<1, 32>>>(blocks[i], values - blocks[i]);
            add<<<1, 32>>>(sum, values);
        }
    }
}

int main() {
    sum = device_array<int>(1), slot = device_array<int *>(1);
    for (size_t later_size : {400, 12000}) among_nodes(later_size, false), among_nodes(later_size, true);
    in_exportable_pool();
    at_freed_blocks();

    uintptr_t *windows = device_array<uintptr_t>(2);
    find_windows<<<1, 1>>>(windows);
    for (int space : {0, 1}) reach(device_array<int>(32), (int *)read_back(windows + space), 0);
    printf("%d\n", read_back(sum));
}
