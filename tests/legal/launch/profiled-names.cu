// A profiler sees each launch under the kernel's own name, whichever checks the launch has.
//
// nvcc: -ldl
//
// case: linked
// nvcc: -ldl -rdc=true
// without-ptx: checked: some
//
// case: debug
// nvcc: -ldl -G

#include <cxxabi.h>
#include <dlfcn.h>

#include "../../harness.cuh"

// The start of what CUPTI tells of a call into the driver.
struct Call {
    int is_exit;
    const char *function;
    const void *parameters, *result;
    const char *kernel;
};

void on_call(void *, int, unsigned, const Call *call) {
    bool is_launch = !call->is_exit && strncmp(call->function, "cuLaunchKernel", 14) == 0;
    if (is_launch && call->kernel && strstr(call->kernel, "profiled"))
        puts(abi::__cxa_demangle(call->kernel, nullptr, nullptr, nullptr));
}

void subscribe() {
    const int DRIVER_CALLS = 1;
    void *cupti = dlopen("libcupti.so.13", RTLD_LAZY), *subscriber;
    if (!cupti) skip("CUPTI is not on the library path");
    auto join = (int (*)(void **, decltype(&on_call), void *))dlsym(cupti, "cuptiSubscribe");
    auto enable = (int (*)(unsigned, void *, int))dlsym(cupti, "cuptiEnableDomain");
    CHECK(join(&subscriber, on_call, nullptr));
    CHECK(enable(1, subscriber, DRIVER_CALLS));
}

__device__ int TOTAL;

__global__ void profiled_fill(int *out) { out[threadIdx.x] = threadIdx.x; }

__global__ void profiled_gather(int *out, const int *order) { out[threadIdx.x] = order[order[threadIdx.x]]; }

__global__ void profiled_sum(const int *in) { atomicAdd(&TOTAL, in[in[threadIdx.x]]); }

__constant__ int STEPS[4] = {1, 2, 3, 4};

__global__ void profiled_step(int *values) { values[threadIdx.x] += STEPS[values[threadIdx.x] & 3]; }

__device__ int twice(int value) { return 2 * value; }
__device__ int (*CHOSEN)(int) = twice;

__global__ void profiled_apply(int *values) { values[threadIdx.x] = CHOSEN(values[threadIdx.x]); }

int main() {
    int *order = device_array<int>(64), *out = device_array<int>(64), total;
    subscribe();
    profiled_fill<<<1, 64>>>(order);
    profiled_gather<<<1, 64>>>(out, order);
    profiled_sum<<<1, 64>>>(out);
    profiled_step<<<1, 64>>>(out);
    profiled_apply<<<1, 64>>>(out);
    print_digest("out", out, 64);
    CHECK(cudaMemcpyFromSymbol(&total, TOTAL, sizeof total));
    printf("%d\n", total);
}
