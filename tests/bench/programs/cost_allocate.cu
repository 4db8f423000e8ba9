// Host time of a cudaMalloc and its cudaFree, by size.
#include "bench.cuh"
#include "host_clock.cuh"

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const struct { const char* name; size_t bytes; int calls; } sizes[] = {
        {"256B_us", 256, 200},     {"4KiB_us", 4 << 10, 200},  {"64KiB_us", 64 << 10, 100}, {"1MiB_us", 1 << 20, 40},
        {"2MiB_us", 2 << 20, 20},  {"5MB_us", 5'000'000, 20},  {"64MiB_us", 64 << 20, 10},  {"1GiB_us", 1 << 30, 2},
    };
    // As in any real program, a small buffer is alive, which keeps CUDA from returning its pool at each free.
    Array<char> resident(256);
    run.alone([&] {
        // From the process's first pair on.
        figure("changing_us", microseconds_each(1, 50'000, [&](int i) { Array<char> buffer(1 + noise(1, i) % 65536); }));
        for (auto size : sizes)
            figure(size.name, microseconds_each(5, size.calls, [&](int) { Array<char> buffer(size.bytes); }));
    });
}
