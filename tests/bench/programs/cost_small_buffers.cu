// Random reads from 600 buffers of 64 KiB to 2 MiB, where small pages cost most.
#include <deque>

#include "bench.cuh"

struct Span {
    const uint32_t* words;
    uint32_t count;
};

__global__ void gather(const Span* spans, int span_count, int reads, uint32_t* sums) {
    uint32_t thread = blockIdx.x * blockDim.x + threadIdx.x, sum = 0;
    for (int i = 0; i < reads; i++) {
        uint64_t choice = bench::mix(uint64_t(thread) * reads + i);
        Span span = spans[uint32_t(choice >> 32) % span_count];
        sum += span.words[uint32_t(choice) % span.count];
    }
    sums[thread] = sum;
}

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const uint32_t count = 600, fewest = (64 << 10) / 4, most = (2 << 20) / 4, threads = 1 << 20;
    std::deque<Array<uint32_t>> buffers;
    Array<Span> spans(count);
    for (uint32_t i = 0; i < count; i++) {
        uint32_t words = fewest + noise(1, i) % (most - fewest);
        spans.set(i, {buffers.emplace_back(words, Between{0, 1000, i}), words});
    }
    Array<uint32_t> sums(threads);
    run.time(sums, [&] { gather<<<threads / 256, 256>>>(spans, count, 16, sums); });
}
