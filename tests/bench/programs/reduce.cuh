// Warp and block reductions in a fixed order, for the inference kernels.
#pragma once

struct Sum {
    __device__ float operator()(float a, float b) const { return a + b; }
};

struct Max {
    __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

template <class Op>
__device__ float warp_reduce(float value, Op op) {
    for (int distance = 16; distance > 0; distance /= 2) value = op(value, __shfl_xor_sync(0xffffffff, value, distance));
    return value;
}

// Every thread of the block gets the result.
template <class Op>
__device__ float block_reduce(float value, Op op, float identity) {
    __shared__ float partial[32];
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    value = warp_reduce(value, op);
    if (lane == 0) partial[warp] = value;
    __syncthreads();
    value = warp_reduce(lane < blockDim.x / 32 ? partial[lane] : identity, op);
    __syncthreads();
    return value;
}
