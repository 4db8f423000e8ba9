// Two streams allocate, use and free one size until its memory is reused, and seldom wait.
//
// flags: --quarantine-size 256K
// extra-seconds: 30

#include "../../harness.cuh"

__global__ void produce(int *buffer, int count, int round, int **slot) {
    buffer[0] = buffer[count - 1] = round;
    *slot = buffer;
}

__global__ void consume(int *const *slot, int count, unsigned *hash) {
    *hash = *hash * 31 + (*slot)[0] + (*slot)[count - 1];
}

int main() {
    cudaStream_t streams[] = {new_stream(), new_stream()};
    int **slots = device_array<int *>(2);
    unsigned *hashes = device_array<unsigned>(2);
    for (int round = 0; round < 1600; round++) {
        int side = round % 2, count = 250, *buffer;
        CHECK(cudaMallocAsync(&buffer, count * sizeof(int), streams[side]));
        produce<<<1, 1, 0, streams[side]>>>(buffer, count, round, slots + side);
        consume<<<1, 1, 0, streams[side]>>>(slots + side, count, hashes + side);
        CHECK(cudaFreeAsync(buffer, streams[side]));
        if (round % 100 == 99) finish();
    }
    print_digest("hashes", hashes, 2);
}
