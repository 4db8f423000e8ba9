// What fits natively fits: stream-ordered blocks of an odd size up to the GPU's last percents, one GiB of
// scratch for many queued steps, and large buffers that come and go while another thread captures.
//
// alone: it fills the GPU
// extra-seconds: 60

#include <thread>
#include <vector>

#include "../../harness.cuh"

constexpr size_t GIB = 1 << 30;

__global__ void touch(char *buffer, int milliseconds) {
    for (int i = 0; i < milliseconds; i++) __nanosleep(1'000'000);
    *buffer = 1;
}

size_t available() {
    size_t free, total;
    CHECK(cudaMemGetInfo(&free, &total));
    return free;
}

int main() {
    char *buffer = device_array<char>(1);
    touch<<<1, 1>>>(buffer, 0);
    const size_t start = available();
    for (int step = 0; step < 40; step++) {
        CHECK(cudaMallocAsync(&buffer, GIB, 0));
        touch<<<1, 1>>>(buffer, 20);
        CHECK(cudaFreeAsync(buffer, 0));
    }
    REQUIRE(available() + 2 * GIB > start);
    finish();

    std::vector<char *> blocks(start / 100 * 97 / 5'000'000);
    for (char *&block : blocks) CHECK(cudaMallocAsync(&block, 5'000'000, 0));
    touch<<<1, 1>>>(blocks.back(), 0);
    for (char *block : blocks) CHECK(cudaFreeAsync(block, 0));
    finish();
    REQUIRE(available() + GIB / 8 > start);

    cudaStream_t captured = new_stream(), other = new_stream();
    cudaGraph_t graph;
    CHECK(cudaStreamBeginCapture(captured, cudaStreamCaptureModeThreadLocal));
    std::thread([&] {
        for (int pair = 0; pair < 30; pair++) {
            CHECK(cudaMalloc(&buffer, start / 8));
            touch<<<1, 1, 0, other>>>(buffer, 5);
            CHECK(cudaStreamSynchronize(other));
            CHECK(cudaFree(buffer));
        }
    }).join();
    CHECK(cudaStreamEndCapture(captured, &graph));
}
