// Kernels with no parameters, and with as many bytes of them as old and new drivers allow.
//
// without-ptx: checked: some

#include "../../harness.cuh"

template <int BYTES> struct Arguments {
    int values[(BYTES - 12) / 4];
    int pick;
};

__device__ int RUNS;

__global__ void bare() { RUNS++; }

template <int BYTES> __global__ void full(int *out, Arguments<BYTES> arguments) {
    out[threadIdx.x] = arguments.values[arguments.pick - threadIdx.x] + RUNS;
}

template <int BYTES> void run_full(int *out) {
    static_assert(sizeof out + sizeof(Arguments<BYTES>) == BYTES);
    Arguments<BYTES> arguments;
    arguments.pick = -1;
    for (int &value : arguments.values) value = ++arguments.pick * 3;
    bare<<<1, 1>>>();
    full<<<1, 32>>>(out, arguments);
    print_digest("out", out, 32);
}

int main() {
    int *out = device_array<int>(32);
    run_full<4096>(out);
    run_full<32764>(out);
}
