// GPU memory in use: at the start, for large and small buffers, and after --count allocate-free pairs.
#include <deque>

#include "bench.cuh"
#include "host_clock.cuh"

static void allocate_and_free(long pairs) {
    for (long i = 0; i < pairs; i++) bench::Array<char> buffer(1 + bench::noise(1, i) % 65536);
}

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const double mib = 1 << 20;
    Array<float> first(256, Uniform{1});
    run.alone([&] {
        const double start = used_bytes();
        figure("start_mib", start / mib);

        std::deque<Array<char>> kept;
        for (int i = 0; i < 40; i++) kept.emplace_back(100'000'000 + noise(2, i) % 4'000'000);
        const double with_large = used_bytes();
        figure("large_mib", (with_large - start) / mib);

        const int small = 8192;
        for (int i = 0; i < small; i++) kept.emplace_back(1000);
        figure("small_bytes", (used_bytes() - with_large) / small);

        // Pools and quarantines fill first, so that only lasting growth counts.
        allocate_and_free(run.count / 10);
        const double settled = used_bytes();
        allocate_and_free(run.count);
        figure("growth_mib", (used_bytes() - settled) / mib);
    });
}
