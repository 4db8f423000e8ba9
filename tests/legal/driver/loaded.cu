// A program that opens the driver itself, and finds each call by name or by `cuGetProcAddress`.
//
// args: dlsym
//
// case: proc-address
// args: legacy
//
// case: per-thread-stream
// args: per-thread

#include <dlfcn.h>

#include "../../driver.cuh"

// `versioned` is the exported symbol, which the driver's own look-up knows as `name`.
#define CALL(name, versioned) ((decltype(&versioned))find(#name, #versioned))

const char *way;

void *find(const char *name, const char *versioned) {
    static void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (strcmp(way, "dlsym") == 0) return dlsym(driver, versioned);
    auto flags = strcmp(way, "legacy") == 0 ? CU_GET_PROC_ADDRESS_LEGACY_STREAM
                                            : CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
    auto look_up = (decltype(&cuGetProcAddress_v2))dlsym(driver, "cuGetProcAddress_v2");
    void *function;
    CHECK(look_up("cuGetProcAddress", (void **)&look_up, 12000, flags, nullptr));
    CHECK(look_up(name, &function, 12000, flags, nullptr));
    return function;
}

int main(int, char **argv) {
    way = argv[1];
    // An interposer must leave the caller's view of `RTLD_NEXT` and of missing names alone.
    REQUIRE(dlsym(RTLD_NEXT, "puts") && !dlsym(RTLD_DEFAULT, "cuNoSuchCall"));

    CUcontext context;
    CUmodule module;
    CUfunction ramp;
    CUdeviceptr buffer;
    int base = 7, values[20];
    void *arguments[] = {&buffer, &base};
    CHECK(CALL(cuInit, cuInit)(0));
    CHECK(CALL(cuDevicePrimaryCtxRetain, cuDevicePrimaryCtxRetain)(&context, 0));
    CHECK(CALL(cuCtxSetCurrent, cuCtxSetCurrent)(context));
    CHECK(CALL(cuModuleLoadData, cuModuleLoadData)(&module, RAMP_PTX));
    CHECK(CALL(cuModuleGetFunction, cuModuleGetFunction)(&ramp, module, "ramp"));
    CHECK(CALL(cuMemAlloc, cuMemAlloc_v2)(&buffer, sizeof values));
    CHECK(CALL(cuLaunchKernel, cuLaunchKernel)(ramp, 1, 1, 1, 20, 1, 1, 0, 0, arguments, nullptr));
    CHECK(CALL(cuMemcpyDtoH, cuMemcpyDtoH_v2)(values, buffer, sizeof values));
    CHECK(CALL(cuMemFree, cuMemFree_v2)(buffer));
    CHECK(CALL(cuModuleUnload, cuModuleUnload)(module));
    CHECK(CALL(cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease_v2)(0));
    printf("%d %d\n", values[0], values[19]);
}
