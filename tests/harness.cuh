// What the test programs share. It includes little, since each program is compiled on its own.

#pragma once

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Neither prints `file:line`, which the runner would take for a part of gpusafe's report.
#define CHECK(...) fail_unless_zero((__VA_ARGS__), #__VA_ARGS__, __LINE__)
#define REQUIRE(...) fail_unless_zero(!(__VA_ARGS__), #__VA_ARGS__, __LINE__)

inline void fail_unless_zero(int status, const char *code, int line) {
    if (status == 0) return;
    fprintf(stderr, "line %d failed (%d): %s\n", line, status, code);
    exit(1);
}

// Ends a program that needs something which this machine lacks.
[[noreturn]] inline void skip(const char *why) {
    puts(why);
    exit(77);
}

// Waits for the device. All launches so far must have succeeded.
inline void finish() {
    CHECK(cudaGetLastError());
    CHECK(cudaDeviceSynchronize());
}

// A zeroed buffer, ready for use in any stream.
template <class T> T *device_array(size_t count) {
    T *array;
    CHECK(cudaMalloc(&array, count * sizeof(T)));
    CHECK(cudaMemset(array, 0, count * sizeof(T)));
    finish();
    return array;
}

template <class T> T *device_copy(const T *host, size_t count) {
    T *array = device_array<T>(count);
    CHECK(cudaMemcpy(array, host, count * sizeof(T), cudaMemcpyHostToDevice));
    finish();
    return array;
}

// A buffer of repeatable pseudo-random values in [0, limit).
template <class T> T *device_noise(size_t count, double limit = 100) {
    static uint64_t state = 1;
    T *host = (T *)malloc(count * sizeof(T));
    for (size_t i = 0; i < count; i++) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        host[i] = T(double(state >> 11) * 0x1p-53 * limit);
    }
    T *array = device_copy(host, count);
    free(host);
    return array;
}

template <class T> T read_back(const T *device) {
    T value;
    finish();
    CHECK(cudaMemcpy(&value, device, sizeof value, cudaMemcpyDefault));
    return value;
}

// Prints a hash (FNV-1a) of each bit of a buffer, for comparison with the native run.
template <class T> void print_digest(const char *label, const T *device, size_t count) {
    size_t size = count * sizeof(T);
    uint8_t *bytes = (uint8_t *)malloc(size);
    finish();
    CHECK(cudaMemcpy(bytes, device, size, cudaMemcpyDefault));
    unsigned long long hash = 0xcbf29ce484222325;
    for (size_t i = 0; i < size; i++) hash = (hash ^ bytes[i]) * 0x100000001b3;
    printf("%s %016llx\n", label, hash);
    free(bytes);
}

inline cudaStream_t new_stream() {
    cudaStream_t stream;
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

// A pool of the first GPU's memory. A `limit` of zero is none.
inline cudaMemPool_t new_pool(size_t limit, bool exportable = false) {
    cudaMemPoolProps properties = {};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.handleTypes = exportable ? cudaMemHandleTypePosixFileDescriptor : cudaMemHandleTypeNone;
    properties.maxSize = limit;
    cudaMemPool_t pool;
    CHECK(cudaMemPoolCreate(&pool, &properties));
    return pool;
}

// The graph of all that `work` puts into the stream it is given.
template <class Work> cudaGraph_t capture(Work work) {
    cudaStream_t stream = new_stream();
    cudaGraph_t graph;
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    work(stream);
    CHECK(cudaStreamEndCapture(stream, &graph));
    return graph;
}

inline cudaGraphExec_t instantiate(cudaGraph_t graph) {
    cudaGraphExec_t executable;
    CHECK(cudaGraphInstantiate(&executable, graph));
    return executable;
}

inline void replay(cudaGraphExec_t executable) {
    CHECK(cudaGraphLaunch(executable, 0));
    finish();
}

// The parameters of a hand-built node with one block.
template <class Kernel>
cudaKernelNodeParams kernel_node(Kernel *kernel, unsigned threads, void **arguments) {
    return {(void *)kernel, dim3(1), dim3(threads), 0, arguments, nullptr};
}

__device__ inline int thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }
