// A program linked straight to the driver, with both ways to pass parameters and to load code.
//
// nvcc: -lcuda
//
// case: per-thread-stream
// nvcc: -DCUDA_API_PER_THREAD_DEFAULT_STREAM

#include "../../driver.cuh"

void show(CUdeviceptr buffer) {
    int values[20];
    CHECK(cuMemcpyDtoH(values, buffer, sizeof values));
    printf("%d %d\n", values[0], values[19]);
}

int main() {
    CUcontext context = new_context();
    CUdeviceptr buffer;
    printf("%d\n", cuMemAlloc(&buffer, 0));
    CHECK(cuMemAlloc(&buffer, 20 * sizeof(int)));

    CUfunction ramp = load_ramp();
    launch_ramp(ramp, 20, buffer, 100);
    show(buffer);

    struct __attribute__((packed)) {
        CUdeviceptr out;
        int base;
    } packed = {buffer, 200};
    size_t size = sizeof packed;
    void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, &packed, CU_LAUNCH_PARAM_BUFFER_SIZE, &size,
                     CU_LAUNCH_PARAM_END};
    CHECK(cuLaunchKernel(ramp, 1, 1, 1, 20, 1, 1, 0, nullptr, nullptr, extra));
    show(buffer);

    CUlibrary library;
    CUkernel kernel;
    CHECK(cuLibraryLoadData(&library, RAMP_PTX, nullptr, nullptr, 0, nullptr, nullptr, 0));
    CHECK(cuLibraryGetKernel(&kernel, library, "ramp"));
    launch_ramp((CUfunction)kernel, 20, buffer, 300);
    show(buffer);
    CHECK(cuKernelGetFunction(&ramp, kernel));
    launch_ramp(ramp, 20, buffer, 400);
    show(buffer);

    // The program must not see the parameter that gpusafe appends, nor a variant's name.
    const char *name;
    size_t offset;
    CHECK(cuFuncGetName(&name, ramp));
    printf("%s %d\n", name, cuFuncGetParamInfo(ramp, 2, &offset, &size));

    CHECK(cuLibraryUnload(library));
    CHECK(cuMemFree(buffer));
    CHECK(cuCtxDestroy(context));
}
