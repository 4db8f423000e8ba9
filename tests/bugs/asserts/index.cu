// One of many queued launches of a lookup is given an index that fails its assertion.
//
// nvcc: -g
// each: direct every-thread
// finding: device-assert
// at: launched
// says: look_up
// says: assertion `row < rows` failed
// says: index.cu:45
//
// case: function
// args: function
// finding: device-assert
// says: look_up<true>
// says: assertion `row < rows` failed
//
// case: graph
// args: graph
// finding: device-assert
// at: replayed
// says: assertion `row < rows` failed
//
// case: status
// args: status
// finding: device-assert
// prints: cudaErrorAssert cudaErrorAssert
//
// case: guard
// flags: --mode guard
// args: direct
// finding: device-assert
// says: look_up
// says: its kernel has no checks
// checked: none

#include <assert.h>

#include "../bug.cuh"

__global__ void scale(float *values) { values[threadIdx.x] *= 2; }

// The directives above name the line of the assertion.
__device__ inline float row_of(const float *table, int row, int rows) {
    // Every thread of the grid may come here at once.
    assert(row < rows);
    return table[row];
}

__device__ __noinline__ float called(const float *table, int row, int rows) {
    return row_of(table, row, rows);
}

template <bool CALLS> __global__ void look_up(float *table, int first, int rows) {
    table[threadIdx.x] = (CALLS ? called : row_of)(table, first + threadIdx.x, rows);
}

void run(bool bug) {
    auto is = [](const char *name) { return strcmp(first_argument, name) == 0; };
    float *table = device_array<float>(64);
    auto kernel = is("function") ? look_up<true> : look_up<false>;
    int blocks = is("every-thread") ? 200 : 1, first = !bug ? 0 : is("every-thread") ? 64 : 1;
    auto innocent = [&](cudaStream_t stream) {
        for (int i = 0; i < 20; i++) {
            kernel<<<1, 64, 0, stream>>>(table, 0, 64);
            scale<<<1, 64, 0, stream>>>(table);
        }
    };
    auto work = [&](cudaStream_t stream) {
        innocent(stream);
        kernel<<<blocks, 64, 0, stream>>>(table, first, 64); // <- launched
        innocent(stream);
    };
    if (is("graph")) CHECK(cudaGraphLaunch(instantiate(capture(work)), 0)); // <- replayed
    else work(0);
    if (!is("status")) return;
    cudaError_t waited = cudaDeviceSynchronize(), later = cudaMemset(table, 0, sizeof *table);
    printf("%s %s\n", cudaGetErrorName(waited), cudaGetErrorName(later));
}
