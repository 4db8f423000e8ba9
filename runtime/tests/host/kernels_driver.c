// The part of a stand-in for libcuda that loads and launches kernels. It prints what it is given.
// The rest comes from driver.c, which it is linked to.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NOT_READY 600
#define TABLES 0x4a0000000000
#define REGISTERS 4
#define MAX_DYNAMIC_SHARED 8
#define SUCCEEDS(name) int name() { return 0; }

typedef struct { const char *kind; } Module;
typedef struct { const char *kind; char *name; int shared; } Function;

SUCCEEDS(cuEventCreate) SUCCEEDS(cuCtxRecordEvent) SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuMemsetD8Async)

int cuDeviceGetAttribute(int *out, int attribute) {
    const int TEXTURE_ALIGNMENT = 14, MAJOR = 75, HOST_POINTERS = 91;
    return *out = attribute == TEXTURE_ALIGNMENT ? 512 : attribute == MAJOR ? 9 : attribute == HOST_POINTERS, 0;
}

int cuModuleGetGlobal_v2(uint64_t *address, uint64_t *size) { return *address = 0x7d0000000000, *size = 16, 0; }

// Whether a kernel is running that will not end by itself.
int driver_is_busy;

int cuEventQuery(void) { return driver_is_busy ? NOT_READY : 0; }

// Whether work in a stream of gpusafe's own would stand behind such a kernel.
int driver_holds_queues;

int cuEventRecord(void) { return driver_is_busy |= driver_holds_queues, 0; }
int cuStreamWaitEvent(void) { return driver_holds_queues && puts("follow"), 0; }
int cuStreamSynchronize(void) { return driver_holds_queues && puts("wait, which never returns"), 0; }

int cuModuleLoadData(Module **out, const char *image) {
    *out = malloc(sizeof **out);
    (*out)->kind = strstr(image, "__gpusafe_bounds") ? "variant" : strstr(image, "__gpusafe_") ? "lookup" : "original";
    printf("load %s%s\n", (*out)->kind, driver_is_busy ? ", which never returns" : "");
    return 0;
}

int cuModuleUnload(Module *module) { return printf("unload %s\n", module->kind), 0; }

int cuModuleGetFunction(Function **out, Module *module, const char *name) {
    *out = malloc(sizeof **out);
    **out = (Function){module->kind, strdup(name), 0};
    return 0;
}

int cuFuncGetAttribute(int *out, int attribute, Function *function) {
    return *out = attribute == REGISTERS ? 24 : attribute == MAX_DYNAMIC_SHARED ? function->shared : 0, 0;
}

int cuFuncSetAttribute(Function *function, int attribute, int value) {
    if (attribute == MAX_DYNAMIC_SHARED) function->shared = value;
    return 0;
}

int cuCtxGetCurrent(uint64_t *);
int cuStreamGetCtx(uint64_t stream, uint64_t *out) { return cuCtxGetCurrent(out); }

// Whether it says that some of the host's tables were copied to the GPU before a launch.
int driver_tells_copies;
static int has_copied;

int cuMemcpyHtoDAsync_v2(uint64_t to, uint64_t from, size_t count) {
    if (from >> 40 == TABLES >> 40) return has_copied = 1, 0;
    return ((int (*)(uint64_t, uint64_t, size_t))dlsym(RTLD_NEXT, __func__))(to, from, count);
}

int cuLaunchKernel(Function *function) {
    if (has_copied && driver_tells_copies) puts("copy");
    has_copied = 0;
    printf("launch %s %s", function->kind, function->name);
    return printf(function->shared ? " with %d\n" : "\n", function->shared), 0;
}
