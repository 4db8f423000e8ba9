// A memset stops 24 bytes short, and a kernel reads the whole buffer in one of several ways.
//
// nvcc: -g
// each: byte half word double vector atomic generic loaded async-copy graph crowded
// flags: --uninitialised
// finding: uninitialised-read
// at: made
// says: 1048576-byte allocation

#include <cuda_pipeline.h>

#include "../bug.cuh"

constexpr int SIZE = 1 << 20;

template <class T> __global__ void copy(const char *in, char *out) {
    ((T *)out)[thread_index()] = ((const T *)in)[thread_index()];
}

__global__ void count(const char *in, char *) { atomicAdd((int *)in + thread_index(), 1); }

__global__ void either(const char *in, char *out) {
    __shared__ int spare[256];
    spare[threadIdx.x] = 0;
    const int *volatile from = out ? (const int *)in + thread_index() : spare + threadIdx.x;
    ((int *)out)[thread_index()] = *from;
}

__global__ void through(const char *table, char *out) {
    ((int *)out)[thread_index()] = (*(const int *const *)table)[thread_index()];
}

__global__ void staged(const char *in, char *out) {
    __shared__ int4 tile[256];
    __pipeline_memcpy_async(tile + threadIdx.x, (const int4 *)in + thread_index(), 16);
    __pipeline_commit();
    __pipeline_wait_prior(0);
    ((int4 *)out)[thread_index()] = tile[threadIdx.x];
}

// All of its 32 registers are in use when it reads.
__global__ __launch_bounds__(256, 8) void crowded(const char *in, char *out) {
    volatile int *others = (int *)out;
    int held[24];
#pragma unroll
    for (int i = 0; i < 24; i++) held[i] = others[i];
    int sum = ((const volatile char *)in)[thread_index()];
#pragma unroll
    for (int i = 0; i < 24; i++) sum = sum * held[i] + others[i];
    out[thread_index()] = sum;
}

const struct {
    const char *name;
    void (*kernel)(const char *, char *);
    int bytes;
} READERS[] = {
    {"byte", copy<char>, 1},     {"half", copy<short>, 2},   {"word", copy<int>, 4},
    {"double", copy<double>, 8}, {"vector", copy<int4>, 16}, {"atomic", count, 4},
    {"generic", either, 4},      {"loaded", through, 4},     {"async-copy", staged, 16},
    {"graph", copy<int>, 4},     {"crowded", crowded, 1},
};

void run(bool bug) {
    char *in, *out = device_array<char>(SIZE);
    CHECK(cudaMalloc(&in, SIZE)); // <- made
    CHECK(cudaMemset(in, 1, bug ? SIZE - 24 : SIZE));
    auto &reader = chosen(READERS);
    const char *argument = reader.kernel == through ? (char *)device_copy(&in, 1) : in;
    auto work = [&](cudaStream_t stream) {
        reader.kernel<<<SIZE / 256 / reader.bytes, 256, 0, stream>>>(argument, out);
    };
    strcmp(reader.name, "graph") == 0 ? replay(instantiate(capture(work))) : work(0);
    finish();
    // What comes later excuses nothing.
    CHECK(cudaMemset(in, 0, SIZE));
}
