// A module is loaded with a count of threads for the driver's loader, which changes nothing in its code.
//
// nvcc: -lcuda

#include "../../driver.cuh"

int main() {
    // CU_JIT_BINARY_LOADER_THREAD_COUNT, which the headers of CUDA 13.0 lack.
    CUjit_option options[] = {CUjit_option(35)};
    void *values[] = {(void *)4};
    int *buffer = device_array<int>(50);
    CUmodule module;
    CUfunction ramp;
    if (cuModuleLoadDataEx(&module, RAMP_PTX, 1, options, values) == CUDA_ERROR_INVALID_VALUE) {
        skip("this driver does not know the option");
    }
    CHECK(cuModuleGetFunction(&ramp, module, "ramp"));
    launch_ramp(ramp, 50, (CUdeviceptr)buffer, 100);
    printf("%d\n", read_back(buffer + 49));
}
