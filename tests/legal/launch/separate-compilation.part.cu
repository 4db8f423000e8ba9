// The definitions that separate-compilation.cu uses.

__device__ int CALLS[32];
__constant__ int WEIGHTS[4] = {2, 3, 5, 7};

__device__ int weigh(const int *values) {
    int sum = 0;
    for (int i = 0; i < 4; i++) sum += values[i] * WEIGHTS[(i + threadIdx.x) % 4];
    CALLS[threadIdx.x]++;
    return sum;
}
