// Each stream sets its own element of a __constant__ array before each of its launches.

#include "../../harness.cuh"

constexpr int STREAMS = 4, ROUNDS = 200;
__constant__ int STEP[STREAMS];

__global__ void advance(int *totals, int stream) { totals[stream] += STEP[stream]; }

int main() {
    int *totals = device_array<int>(STREAMS), *steps;
    CHECK(cudaMallocHost(&steps, ROUNDS * sizeof(int)));
    cudaStream_t streams[STREAMS];
    for (cudaStream_t &stream : streams) stream = new_stream();
    for (int round = 0; round < ROUNDS; round++) {
        steps[round] = round * round;
        for (int i = 0; i < STREAMS; i++) {
            CHECK(cudaMemcpyToSymbolAsync(STEP, &steps[round], sizeof(int), i * sizeof(int), cudaMemcpyHostToDevice, streams[i]));
            advance<<<1, 1, 0, streams[i]>>>(totals, i);
        }
    }
    finish();
    for (int i = 0; i < STREAMS; i++) printf("%d\n", read_back(totals + i));
}
