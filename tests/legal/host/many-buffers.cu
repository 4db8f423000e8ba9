// A thousand live buffers of mixed sizes keep their contents while others come and go.
//
// alone: its many mappings would wait for the driver's lock
//
// case: guard
// alone: its many mappings would wait for the driver's lock
// flags: --mode guard
// checked: none

#include "../../harness.cuh"

constexpr int COUNT = 1000;

struct Span {
    unsigned char *bytes;
    int size;
};

__global__ void stamp_ends(const Span *spans, int step) {
    Span span = spans[blockIdx.x * step];
    span.bytes[0] = span.bytes[span.size - 1] = blockIdx.x * step % 251;
}

__global__ void count_intact(const Span *spans, int *intact) {
    Span span = spans[blockIdx.x];
    int stamp = blockIdx.x % 251;
    atomicAdd(intact, span.bytes[0] == stamp && span.bytes[span.size - 1] == stamp);
}

int main() {
    static Span spans[COUNT];
    for (int step : {1, 2, 5}) {
        for (int i = 0; i < COUNT; i += step) {
            CHECK(cudaFree(spans[i].bytes));
            spans[i].size = 1 + (i * 7919 + step) % (i % 100 ? 9000 : 5'000'000);
            CHECK(cudaMalloc(&spans[i].bytes, spans[i].size));
        }
        Span *table = device_copy(spans, COUNT);
        int *intact = device_array<int>(1);
        stamp_ends<<<COUNT / step, 1>>>(table, step);
        count_intact<<<COUNT, 1>>>(table, intact);
        REQUIRE(read_back(intact) == COUNT);
    }
}
