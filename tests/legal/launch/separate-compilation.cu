// Two translation units share a function, a variable, a constant and a caller's local array.
//
// nvcc: -rdc=true
// with: separate-compilation.part.cu
//
// case: debug
// nvcc: -G

#include "../../harness.cuh"

extern __device__ int CALLS[];
extern __constant__ int WEIGHTS[4];
__device__ int weigh(const int *values);

__global__ void weigh_all(const int *in, int *out) {
    __shared__ int common[4];
    int own[4];
    for (int i = 0; i < 4; i++) own[i] = in[threadIdx.x + i];
    if (threadIdx.x < 4) common[threadIdx.x] = WEIGHTS[3 - threadIdx.x];
    __syncthreads();
    int total = weigh(own) + weigh(common) + weigh(in + threadIdx.x);
    out[threadIdx.x] = total + CALLS[threadIdx.x];
}

int main() {
    int *out = device_array<int>(32);
    weigh_all<<<1, 32>>>(device_noise<int>(35), out);
    print_digest("out", out, 32);
}
