// Histogram of 12-bit samples: a grid-stride loop, with private bins for each block in shared memory.
// Planted bug: one sample has 13 bits.
#include "bench.cuh"

constexpr int BINS = 4096;

__global__ void histogram(const uint16_t* samples, size_t count, unsigned* bins) {
    __shared__ unsigned block_bins[BINS];
    for (int bin = threadIdx.x; bin < BINS; bin += blockDim.x) block_bins[bin] = 0;
    __syncthreads();
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
        atomicAdd(&block_bins[samples[i]], 1);
    __syncthreads();
    for (int bin = threadIdx.x; bin < BINS; bin += blockDim.x) atomicAdd(&bins[bin], block_bins[bin]);
}

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const size_t count = 100'000'000;
    Array<uint16_t> samples(count, Between{0, BINS, 1});
    Array<unsigned> bins(BINS);
    if (run.bug) samples.set(count / 3, BINS);
    run.time(bins, [&] { bins.set_bytes(0); }, [&] { histogram<<<1024, 256>>>(samples, count, bins); });
}
