// What the benchmark's programs share: arguments, device arrays, seeded inputs, timing and the output hash.
//
// A program prints one `bench NAME VALUE` line for each figure. With --wait it prints `bench ready` after
// its set-up, measures once a line arrives on stdin, prints `bench done`, and stays until stdin closes.
// So many programs can start together while only one at a time uses the GPU.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#define CHECK(call) bench::check((call), #call)

namespace bench {

inline void check(cudaError_t status, const char* what) {
    if (status != cudaSuccess) {
        fprintf(stderr, "%s: %s\n", what, cudaGetErrorString(status));
        exit(1);
    }
}

inline void finish() {
    CHECK(cudaGetLastError());
    CHECK(cudaDeviceSynchronize());
}

constexpr int blocks(size_t items, int per_block) { return (items + per_block - 1) / per_block; }

// SplitMix64's finaliser.
__host__ __device__ inline uint64_t mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
}

__host__ __device__ inline uint32_t noise(uint32_t seed, size_t i) { return mix((uint64_t(seed) << 40) + i) >> 32; }

// Floats in [-1, 1).
struct Uniform {
    uint32_t seed;
    __device__ float operator()(size_t i) const { return (noise(seed, i) >> 8) / 8388608.0f - 1.0f; }
};

// Integers in [low, high).
struct Between {
    uint32_t low, high, seed;
    __device__ uint32_t operator()(size_t i) const { return low + noise(seed, i) % (high - low); }
};

struct Iota {
    __device__ uint32_t operator()(size_t i) const { return i; }
};

// Row starts of a sparse matrix whose rows vary in length around `mean`.
struct RowStarts {
    uint32_t mean, seed;
    __device__ uint32_t operator()(size_t row) const { return row == 0 ? 0 : row * mean - noise(seed, row) % mean; }
};

template <class T, class Generator>
__global__ void generate(T* out, size_t count, Generator value) {
    size_t i = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
    if (i < count) out[i] = value(i);
}

// Integer sums commute, so the order in which threads finish does not show.
template <class Word>
__global__ void digest(const Word* words, size_t count, unsigned long long* sum) {
    unsigned long long part = 0;
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
        part += mix(mix(i) + words[i]);
    atomicAdd(sum, part);
}

// Set by --tagged.
inline bool is_stream_ordered = false;

// The last of several from one stack, since gpusafe gives the first guard pages.
inline void* stream_ordered(size_t bytes, int times, bool keeps_all) {
    void* block = nullptr;
    for (volatile int i = 0; i < times; i = i + 1) {
        if (block && !keeps_all) CHECK(cudaFreeAsync(block, 0));
        CHECK(cudaMallocAsync(&block, bytes, 0));
    }
    return block;
}

// One allocation of exactly `count` elements.
template <class T>
class Array {
public:
    explicit Array(size_t count) : count_(count) {
        if (is_stream_ordered) data_ = static_cast<T*>(stream_ordered(count * sizeof(T), 2, false));
        else CHECK(cudaMalloc(&data_, count * sizeof(T)));
    }
    template <class Generator>
    Array(size_t count, Generator value) : Array(count) { fill(value); }
    Array(const Array&) = delete;
    ~Array() { release(); }

    operator T*() const { return data_; }
    T* data() const { return data_; }

    template <class Generator>
    void fill(Generator value) { generate<<<blocks(count_, 256), 256>>>(data_, count_, value); }
    void set_bytes(int byte) { CHECK(cudaMemsetAsync(data_, byte, count_ * sizeof(T))); }
    void set(size_t i, T value) { CHECK(cudaMemcpy(data_ + i, &value, sizeof(T), cudaMemcpyHostToDevice)); }

    T get(size_t i) const {
        T value;
        CHECK(cudaMemcpy(&value, data_ + i, sizeof(T), cudaMemcpyDeviceToHost));
        return value;
    }

    void release() {
        CHECK(cudaFree(data_));
        data_ = nullptr;
    }

    uint64_t hash() const {
        static_assert(sizeof(T) % sizeof(uint32_t) == 0, "outputs are hashed by the word");
        Array<unsigned long long> sum(1);
        sum.set_bytes(0);
        digest<<<256, 256>>>(reinterpret_cast<const uint32_t*>(data_), count_ * sizeof(T) / sizeof(uint32_t), sum.data());
        finish();
        return sum.get(0);
    }

private:
    T* data_ = nullptr;
    size_t count_;
};

inline double median(std::vector<double> values) {
    std::sort(values.begin(), values.end());
    return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

inline void figure(const char* name, double value) { printf("bench %s %.9g\n", name, value); }

// The command line, and this program's turn on the GPU.
class Run {
public:
    bool bug = false;  // run once, with the planted bug
    int repeats = 11;
    long count = 0;  // the size of the experiment, for the programs that take one

    Run(int argc, char** argv) {
        for (int i = 1; i < argc; i++) {
            if (!strcmp(argv[i], "--bug")) bug = true;
            else if (!strcmp(argv[i], "--wait")) wait_ = true;
            else if (!strcmp(argv[i], "--tagged")) is_stream_ordered = true;
            else if (!strcmp(argv[i], "--repeats")) repeats = number(argv[++i], 1, 10000);
            else if (!strcmp(argv[i], "--count")) count = number(argv[++i], 0, 1000000000);
            else usage();
        }
        // These take the guard pages of a program's first allocations, and then share every tag.
        for (size_t bytes : {256, 2 << 20}) stream_ordered(bytes, is_stream_ordered ? 300 : 0, true);
    }

    // Calls `measure` while no other program of the benchmark works.
    template <class Measure>
    void alone(Measure measure) const {
        finish();
        pause("ready", '\n');
        measure();
        pause("done", EOF);
    }

    // Prints the median GPU time of `work`, and the hash of its output. `reset` restores what `work` changed.
    template <class T, class Reset, class Work>
    void time(const Array<T>& output, Reset reset, Work work) const {
        reset();
        work();
        if (bug) return finish();
        alone([&] {
            figure("kernel_ms", median_ms(reset, work));
            printf("bench hash %016llx\n", static_cast<unsigned long long>(output.hash()));
        });
    }

    template <class T, class Work>
    void time(const Array<T>& output, Work work) const { time(output, [] {}, work); }

private:
    bool wait_ = false;

    [[noreturn]] static void usage() {
        fprintf(stderr, "arguments: [--bug] [--wait] [--tagged] [--repeats 1..10000] [--count 0..1000000000]\n");
        exit(2);
    }

    static long number(const char* text, long low, long high) {
        if (!text) usage();
        char* end;
        long value = strtol(text, &end, 10);
        if (end == text || *end || value < low || value > high) usage();
        return value;
    }

    void pause(const char* state, int until) const {
        if (!wait_) return;
        printf("bench %s\n", state);
        fflush(stdout);
        for (int c = getchar(); c != until && c != EOF;) c = getchar();
    }

    // Passes are queued without a wait between them, behind an untimed one that wakes the GPU.
    template <class Reset, class Work>
    double median_ms(Reset reset, Work work) const {
        struct Span { cudaEvent_t start, stop; };
        std::vector<Span> spans(repeats + 1);
        for (Span& span : spans) {
            CHECK(cudaEventCreate(&span.start));
            CHECK(cudaEventCreate(&span.stop));
        }
        for (Span& span : spans) {
            reset();
            CHECK(cudaEventRecord(span.start));
            work();
            CHECK(cudaEventRecord(span.stop));
        }
        finish();
        std::vector<double> times;
        for (Span& span : spans) {
            float ms;
            CHECK(cudaEventElapsedTime(&ms, span.start, span.stop));
            if (&span != &spans.front()) times.push_back(ms);
            CHECK(cudaEventDestroy(span.start));
            CHECK(cudaEventDestroy(span.stop));
        }
        return median(times);
    }
};

}  // namespace bench
