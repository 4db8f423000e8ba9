// An unchecked kernel that waits for the host holds all the hardware's queues, while the program allocates memory
// that gpusafe wants to fill. In machine code, one such kernel plainly reads what the host writes, and one does not.
//
// nvcc: -lcuda
// each: plain subtle
// flags: --uninitialised --kernel-exclude await_host
// checked: any
// never: WARNING
//
// case: unmappable
// each: plain-private subtle-private
// flags: --uninitialised --kernel-exclude await_host
// checked: any
// says: some memory is not checked for uninitialised reads

#include "../../driver.cuh"
#include "../../queues.cuh"

// With its shared memory and two blocks, it could be a scan whose blocks only wait for each other.
template <bool plain> __global__ void await_host(volatile Signal *signal) {
    __shared__ int seen[32];
    int now = WAIT;
    for (int milliseconds = 0; now == WAIT && milliseconds < 8000; milliseconds++) {
        __nanosleep(1'000'000);
        if (plain) now = *signal;
        else asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(now) : "l"(signal) : "memory");
    }
    seen[threadIdx.x] = now;
    __syncthreads();
    if (seen[31 - threadIdx.x] == WAIT) *(Signal *)signal = GAVE_UP;
}

template <bool plain> void hold_by_kernel(cudaStream_t stream, volatile Signal *signal) {
    await_host<plain><<<2, 32, 0, stream>>>(signal);
}

int main(int, char **argv) {
    char *mapped = reserve_granules(1), *placed;
    volatile Signal *signal = hold_all_queues(strstr(argv[1], "plain") ? hold_by_kernel<true> : hold_by_kernel<false>);
    CHECK(cudaMalloc(&placed, 5'000'000));
    map_granule(mapped, !strstr(argv[1], "private"));
    open_gate(signal);
    finish();
}
