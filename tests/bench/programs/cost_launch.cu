// Host time of a launch, with --count further allocations alive.
#include "bench.cuh"
#include "host_clock.cuh"

__global__ void add(const float* a, const float* b, float* sum, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) sum[i] = a[i] + b[i];
}

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    // A batch fits the driver's queue, so no launch waits for the GPU.
    const int n = 256, batches = 101, calls = 250;
    std::vector<float*> buffers(64 + run.count);
    for (float*& buffer : buffers) CHECK(cudaMalloc(&buffer, n * sizeof(float)));
    auto same = [&](int) { add<<<1, n>>>(buffers[0], buffers[1], buffers[2], n); };
    auto varied = [&](int call) {
        auto pick = [&](uint32_t seed) { return buffers[noise(seed, call) % buffers.size()]; };
        add<<<1, n>>>(pick(1), pick(2), pick(3), 1 + call % n);
    };
    same(0);
    run.alone([&] {
        figure("same_us", microseconds_each(batches, calls, same));
        figure("varied_us", microseconds_each(batches, calls, varied));
    });
}
