// On a full GPU, queued frees serve blocks of any size, and a request that cannot fit fails at once.
//
// alone: it takes all memory
// checked: any

#include <vector>

#include "../../harness.cuh"

constexpr size_t MIB = 1 << 20, ROUND = 1280 * MIB;

__global__ void await_gate(volatile int *gate) {
    for (int i = 0; !gate[0] && i < 10'000; i++) __nanosleep(1'000'000);
    gate[1] = gate[0];
}

__global__ void stamp(int *block, size_t last, int value) { block[0] = block[last] = value; }

__global__ void count(int *right, const int *block, size_t last, int value) {
    atomicAdd(right, block[0] == value && block[last] == value);
}

// Takes blocks, uses some, and frees all.
void use(size_t total, size_t size, int *right, cudaStream_t stream) {
    std::vector<int *> blocks(total / size);
    for (int *&block : blocks) CHECK(cudaMallocAsync(&block, size, stream));
    size_t last = size / sizeof(int) - 1;
    for (size_t i = 0; i < blocks.size(); i += 64) stamp<<<1, 1, 0, stream>>>(blocks[i], last, i + 1);
    for (size_t i = 0; i < blocks.size(); i += 64) count<<<1, 1, 0, stream>>>(right, blocks[i], last, i + 1);
    for (int *block : blocks) CHECK(cudaFreeAsync(block, stream));
}

int main() {
    cudaStream_t streams[2] = {new_stream(), new_stream()};
    int *right = device_array<int>(1), *gate;
    CHECK(cudaMallocHost(&gate, 2 * sizeof(int)));
    // Loads the kernels, and takes the first small blocks, which have pages of their own.
    use(300 * 1024, 1024, right, streams[0]);
    finish();
    size_t free, total;
    void *rest, *none;
    CHECK(cudaMemGetInfo(&free, &total));
    CHECK(cudaMalloc(&rest, free - 2048 * MIB));

    gate[0] = gate[1] = 0;
    await_gate<<<1, 1, 0, streams[0]>>>(gate);
    use(ROUND, MIB, right, streams[0]);
    use(ROUND, ROUND, right, streams[0]);
    use(ROUND, MIB, right, streams[0]);
    use(ROUND, ROUND, right, streams[1]);
    void *first, *between, *last;
    CHECK(cudaMallocAsync(&first, ROUND / 2, streams[1]));
    CHECK(cudaMallocAsync(&between, 64 * MIB, streams[1]));
    CHECK(cudaMallocAsync(&last, ROUND / 2, streams[1]));
    for (void *block : {first, last}) CHECK(cudaFreeAsync(block, streams[1]));
    // CUDA itself cannot join the two. If they are joined, the block must work.
    int *joined = nullptr;
    if (cudaMallocAsync(&joined, ROUND, streams[1]) == cudaSuccess) {
        stamp<<<1, 1, 0, streams[1]>>>(joined, ROUND / sizeof(int) - 1, 7);
    }
    fputs(joined ? "joined\n" : "refused\n", stderr);
    puts(cudaGetErrorName(cudaMallocAsync(&none, 4096 * MIB, streams[0])));
    puts(cudaGetErrorName(cudaMalloc(&none, 4096 * MIB)));
    cudaGetLastError();
    *(volatile int *)gate = 1;
    finish();
    REQUIRE(gate[1] == 1);
    REQUIRE(!joined || read_back(joined) + read_back(joined + ROUND / sizeof(int) - 1) == 14);
    printf("%d\n", read_back(right));
}
