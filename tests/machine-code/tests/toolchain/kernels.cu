// Kernels with each thing that the rewriter must know. None of them is meant to run.

#include <assert.h>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>
#include <stdio.h>

#define KERNEL extern "C" __global__ void

__device__ int TABLE[64];
__constant__ int WEIGHTS[8];

struct View {
    int length;
    float *data;
};
struct Many {
    float *starts[16];
};

KERNEL copy(float *to, const float *from) { to[threadIdx.x] = from[threadIdx.x + 1]; }
KERNEL nothing() {}
KERNEL in_struct(View view) { view.data[threadIdx.x] = view.length; }
KERNEL either(float *a, float *b) { (threadIdx.x % 2 ? a : b)[threadIdx.x] = 1; }
KERNEL indexed(const __grid_constant__ Many many) { many.starts[blockIdx.x][threadIdx.x] = 1; }
KERNEL loaded(float **rows) { rows[blockIdx.x][threadIdx.x] = 1; }
KERNEL variable(int index) { TABLE[index] = 1; }
KERNEL weighted(int *out) { *out = WEIGHTS[*out]; }
KERNEL points(const int **out, int *values, bool own) {
    *out = own ? values : WEIGHTS;
    *values = **(const int *volatile *)out;
}
KERNEL divided(long *values) { values[values[0] / values[1]] = 0; }
KERNEL halves(__half *sums) { atomicAdd(&sums[threadIdx.x], __half(1.0f)); }

KERNEL shared(float *out) {
    __shared__ float tile[128];
    __pipeline_memcpy_async(&tile[threadIdx.x], &out[threadIdx.x], sizeof(float));
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncthreads();
    out[threadIdx.x] = tile[3] + tile[127 - threadIdx.x];
}

KERNEL two_arrays(int index) {
    __shared__ volatile int fixed[32];
    extern __shared__ volatile int sized_at_launch[];
    fixed[index] = sized_at_launch[threadIdx.x];
}

KERNEL one_of_two_arrays(int index) {
    __shared__ volatile int even[32], odd[32];
    (index % 2 ? odd : even)[threadIdx.x] = 1;
}

KERNEL local(int *out) {
    int counts[40] = {};
    for (int i = 0; i < out[0]; i++) counts[out[i]]++;
    out[0] = counts[out[1]];
}

KERNEL talks(int *out) {
    assert(out[0] > 0);
    printf("%d\n", out[1]);
}

KERNEL heap(int **slot) {
    free(*slot);
    *slot = (int *)malloc(40);
}

KERNEL crowded(int *out, const int *in, int count) {
    int values[12];
    for (int i = 0; i < 12; i++) values[i] = in[i] < count ? in[in[i]] : 0;
    for (int i = 0; i < 12; i++) {
        if (in[i] < count) out[in[i]] = values[11 - i];
    }
}

__device__ __noinline__ int twice(int *at) { return 2 * *at; }
__device__ __noinline__ int thrice(int *at) { return 3 * *at; }
__device__ int (*CHOSEN)(int *) = twice;

KERNEL calls(int *out) { out[1] = twice(out) + thrice(out + 2); }
KERNEL chooses() { CHOSEN = thrice; }

KERNEL larger(unsigned *out, unsigned a, unsigned b) {
    bool high, low;
    unsigned most = __vibmax_u16x2(a, b, &high, &low);
    if (high) out[9] = most;
    if (low) out[threadIdx.x] = most;
}

KERNEL aligned(char *bytes) { ((uint4 *)(((size_t)bytes + 15) & ~15ul))[threadIdx.x] = {}; }

KERNEL far(float *to, const float *from, long index) { to[index] = *from; }
KERNEL scattered(float *to, const long *index) { to[*index] = 1; }
KERNEL awaits(volatile int *flag, int *sum) {
    __shared__ int parts[32];
    while (!*flag) {}
    parts[threadIdx.x] = *sum;
    __syncthreads();
    *sum = parts[31 - threadIdx.x];
}
