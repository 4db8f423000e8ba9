// Resamples a signal at given places, with a filter whose taps are in constant memory.
// Planted bug: the last place leaves no room for the filter.
#include "bench.cuh"

constexpr int TAPS = 16;
__constant__ float WEIGHTS[TAPS];

__global__ void resample(const float* signal, const int* places, float* out, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    const float* window = signal + places[i];
    float sum = 0;
    for (int tap = 0; tap < TAPS; tap++) sum += WEIGHTS[tap] * window[tap];
    out[i] = sum;
}

struct Jittered {
    __device__ int operator()(size_t i) const { return i + bench::noise(1, i) % 8; }
};

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const int count = 1 << 25, length = count + 8 + TAPS;
    float weights[TAPS];
    for (int tap = 0; tap < TAPS; tap++) weights[tap] = 1.0f / (1 + tap);
    CHECK(cudaMemcpyToSymbol(WEIGHTS, weights, sizeof weights));
    Array<int> places(count, Jittered{});
    Array<float> signal(length, Uniform{2}), out(count);
    if (run.bug) places.set(count - 1, length - TAPS + 1);
    run.time(out, [&] { resample<<<blocks(count, 256), 256>>>(signal, places, out, count); });
}
