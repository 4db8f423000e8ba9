// Functions with `alloca` that keep many values alive, called where the warp has diverged.
// Checks leave them short of registers.
//
// without-ptx: checked: some
//
// case: debug
// nvcc: -G
//
// case: relocatable
// nvcc: -rdc=true
// without-ptx: checked: some
//
// case: older-target
// nvcc: -gencode arch=compute_75,code=compute_75

#include <alloca.h>

#include "../../harness.cuh"

__device__ __noinline__ int *advance(int *cursor, const int *end) {
    return cursor + 1 == end ? nullptr : cursor + 1;
}

template <int SUMS> __device__ __noinline__ int mix(const int *in, int count) {
    int *squares = (int *)alloca(count * sizeof(int));
    unsigned sums[SUMS], total = 0;
#pragma unroll
    for (int i = 0; i < SUMS; i++) sums[i] = in[i];
    for (int i = 0; i < count; i++) squares[i] = i * i;
    for (int *cursor = squares; cursor; cursor = advance(cursor, squares + count)) {
#pragma unroll
        for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * 3 + *cursor + sums[(i + 1) % SUMS];
    }
#pragma unroll
    for (int i = 0; i < SUMS; i++) total = total * 31 + sums[i];
    return total;
}

struct Weights {
    short of[7];
};

// Recurses, is called through a pointer, and takes and gives a struct.
__device__ __noinline__ Weights fold(Weights weights, const int *in, int depth) {
    int *kept = (int *)alloca((1 + depth) * sizeof(int));
    for (int i = 0; i <= depth; i++) kept[i] = weights.of[(in[i] + depth) % 7];
    if (depth) weights = fold(weights, in + 1, depth - 1);
    for (int *cursor = kept; cursor; cursor = advance(cursor, kept + depth + 1)) {
        weights.of[*cursor & 3] += *cursor + 1;
    }
    return weights;
}

__device__ Weights (*FOLD)(Weights, const int *, int) = fold;

__global__ void fold_each(const int *in, Weights *out) {
    out[threadIdx.x] = FOLD({{1, 2, 3, 4, 5, 6, 7}}, in + threadIdx.x, threadIdx.x % 3);
}

// Enough calls to overflow the stack, were one not to give its `alloca` back.
template <int SUMS> __global__ void churn(const int *in, unsigned *out) {
    unsigned total = 0;
    for (int call = 0; call < 600 + threadIdx.x % 3; call++) {
        if ((in[call % 64] ^ threadIdx.x) & 3) total += mix<SUMS>(in, 1 + (call + threadIdx.x) % 7);
        total ^= total >> 3;
    }
    out[threadIdx.x] = total;
}

template <int SUMS> void run(const int *in) {
    const int threads = 256;
    unsigned *out = device_array<unsigned>(threads);
    churn<SUMS><<<1, threads>>>(in, out);
    print_digest("out", out, threads);
}

int main() {
    const int *in = device_noise<int>(128);
    run<4>(in);
    run<24>(in);
    run<90>(in);
    Weights *out = device_array<Weights>(64);
    fold_each<<<1, 64>>>(in, out);
    print_digest("weights", out, 64);
}
