// Wall time of 16 threads that each allocate, use and free buffers of changing size in a stream of their own.
#include <thread>

#include "bench.cuh"
#include "host_clock.cuh"

__global__ void stamp(int* buffer, int count) { buffer[threadIdx.x * (count - 1) / 31] = count; }

static void work(int seed, int rounds) {
    cudaStream_t stream;
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    for (int round = 0; round < rounds; round++) {
        int* buffer;
        int count = 1 + bench::noise(seed, round) % (round % 16 ? 16384 : 1 << 20);
        CHECK(cudaMallocAsync(&buffer, count * sizeof(int), stream));
        stamp<<<1, 32, 0, stream>>>(buffer, count);
        CHECK(cudaFreeAsync(buffer, stream));
        if (round % 100 == 99) CHECK(cudaStreamSynchronize(stream));
    }
    CHECK(cudaStreamDestroy(stream));
}

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    work(0, 1);
    finish();
    run.alone([&] {
        auto all = [](int) {
            std::vector<std::thread> threads;
            for (int seed = 0; seed < 16; seed++) threads.emplace_back(work, seed, 3000);
            for (std::thread& thread : threads) thread.join();
            finish();
        };
        figure("threads_ms", microseconds_each(1, 1, all) / 1000);
    });
}
