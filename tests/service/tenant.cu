// A program on a shared server. It obeys one command a line, and answers each with a line.

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <unistd.h>
#include <vector>

__global__ void store(char *buffer, size_t index, long long delay) {
    for (long long start = clock64(); clock64() - start < delay;) {}
    buffer[index] = 1;
}

struct Buffer { char *bytes; size_t size; };
static std::vector<Buffer> buffers;

static cudaError_t allocate(size_t size) {
    char *bytes;
    cudaError_t status = cudaMalloc(&bytes, size);
    if (status == cudaSuccess) buffers.push_back({bytes, size});
    cudaGetLastError();
    return status;
}

static cudaError_t touch_all() {
    for (Buffer buffer : buffers) store<<<1, 1>>>(buffer.bytes, buffer.size - 1, 0);
    return cudaDeviceSynchronize();
}

// The mean nanoseconds to allocate and free, in the quickest of some rounds.
static long time_pairs(size_t size, int pairs, int pause_us) {
    using Clock = std::chrono::steady_clock;
    Clock::duration best = Clock::duration::max();
    for (int round = 0; round < 4; round++) {
        Clock::duration total{};
        for (int pair = 0; pair < pairs; pair++) {
            void *bytes;
            if (pause_us) usleep(pause_us);
            Clock::time_point start = Clock::now();
            if (cudaMalloc(&bytes, size) || cudaFree(bytes)) return -1;
            total += Clock::now() - start;
        }
        best = std::min(best, total);
    }
    return std::chrono::nanoseconds(best).count() / pairs;
}

static long obey(const char *command, size_t number) {
#define ON(name) if (!strcmp(command, name))
    size_t free_bytes, total;
    ON("pid") return getpid();
    ON("allocate") return allocate(number);
    ON("touch") return touch_all();
    ON("time") return time_pairs(number, 160, 0);
    ON("time-idle") return time_pairs(number, 32, 1000);
    ON("free-mib") return cudaMemGetInfo(&free_bytes, &total) ? -1 : long(free_bytes >> 20);
    Buffer last = buffers.back();
    ON("free") return buffers.pop_back(), cudaFree(last.bytes);
    ON("overflow") return store<<<1, 1>>>(last.bytes, last.size + number, 0), cudaDeviceSynchronize();
    // The fault comes while the process is stopped, so that it cannot report it.
    ON("overflow-later") return store<<<1, 1>>>(last.bytes, last.size + number, 200000000), raise(SIGSTOP);
    return -1;
}

int main() {
    if (cudaFree(nullptr) != cudaSuccess) return 77;
    char command[32];
    for (size_t number; scanf("%31s %zu", command, &number) == 2; fflush(stdout))
        printf("%ld\n", obey(command, number));
}
