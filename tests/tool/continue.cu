// Two kernels overrun their buffers, one of them in 28 threads of each of three launches.
//
// flags: --on-error continue
// finding: out-of-bounds write of 4 bytes
// finding: out-of-bounds read of 4 bytes
// at: store load
// says: 2 findings
// says: folded
// prints: last 99, sum 0
// checked: all
//
// case: from-environment
// shell: GPUSAFE_OPTIONS=on_error=continue:error_exitcode=7 $CTL run --error-exitcode 9 -- $APP
// finding: out-of-bounds write
// finding: out-of-bounds read
// exit: 9
//
// case: stop
// finding: out-of-bounds write
// never: last 99
//
// case: print-limit
// flags: --on-error continue --print-limit 1
// finding: out-of-bounds write
// says: 1 beyond --print-limit
//
// case: suppressed
// shell: printf 'kernel:overfill\nout-of-bounds:src:continue.cu\n' > known
// shell: $CTL run --suppressions known -- $APP
// says: suppressed
// prints: last 99
// needs: source lines
//
// case: partly-suppressed
// shell: echo kernel:overfill > known
// shell: $CTL run --suppressions known -- $APP
// finding: out-of-bounds read
//
// case: exclude
// flags: --kernel-exclude overfill --canaries=off
// finding: out-of-bounds read
// says: 1 of 2 kernels checked exactly
//
// case: include
// flags: --kernel-include overfill --on-error continue
// finding: out-of-bounds write
// says: 1 of 2 kernels checked exactly

#include "../harness.cuh"

__global__ void overfill(int *out) {
    out[threadIdx.x] = threadIdx.x; // <- store
}

__global__ void overread(const int *in, int *sum) {
    *sum = in[100]; // <- load
}

int main() {
    // Both overruns stay in the slack, where an unchecked kernel does not fault.
    int *values = device_array<int>(100), *sum = device_noise<int>(1, 1e6);
    for (int round = 0; round < 3; round++) overfill<<<1, 128>>>(values);
    finish();
    overread<<<1, 1>>>(values, sum);
    printf("last %d, sum %d\n", read_back(values + 99), read_back(sum));
}
