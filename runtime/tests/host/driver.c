// A stand-in for libcuda with one context and no GPU. Device memory is little more than addresses.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NATIVE 0x7e0000000000
#define PRIMARY 0x100
#define GREEN 0x200
#define TEXTURE_ALIGNMENT 14
#define HOST_POINTERS 91
#define MPS_ENABLED 133
#define OWN_STREAM 0x77
#define CAPACITY (1ull << 30)
#define SUCCEEDS(name) int name() { return 0; }
#define GIVES(name, type, value) int name(type *out) { *out = value; return 0; }

SUCCEEDS(cuInit) SUCCEEDS(cuCtxPushCurrent_v2) SUCCEEDS(cuCtxPopCurrent_v2)
SUCCEEDS(cuDeviceGetUuid_v2) SUCCEEDS(cuThreadExchangeStreamCaptureMode) SUCCEEDS(cuMemAddressFree)
SUCCEEDS(cuMemHostRegister_v2) SUCCEEDS(cuMemHostUnregister) SUCCEEDS(cuMemMap) SUCCEEDS(cuMemUnmap)
SUCCEEDS(cuMemSetAccess) SUCCEEDS(cuMemRelease) SUCCEEDS(cuCtxDestroy_v2) SUCCEEDS(cuCtxDetach)
SUCCEEDS(cuDevicePrimaryCtxRelease_v2) SUCCEEDS(cuDevicePrimaryCtxReset_v2) SUCCEEDS(cuStreamBeginCapture_v2)
GIVES(cuStreamCreateWithPriority, uint64_t, OWN_STREAM) SUCCEEDS(cuStreamSynchronize) SUCCEEDS(cuGraphLaunch)
SUCCEEDS(cuGraphGetEdges_v2) SUCCEEDS(cuGraphNodeGetType) SUCCEEDS(cuGraphKernelNodeGetParams_v2)
SUCCEEDS(cuGraphExecKernelNodeSetParams_v2) SUCCEEDS(cuGraphExecChildGraphNodeSetParams) SUCCEEDS(cuGraphExecNodeSetParams)
GIVES(cuGraphInstantiateWithFlags, uint64_t, 1)
GIVES(cuCtxAttach, uint64_t, PRIMARY) GIVES(cuDevicePrimaryCtxRetain, uint64_t, PRIMARY)
GIVES(cuGreenCtxCreate, uint64_t, 1) GIVES(cuCtxFromGreenCtx, uint64_t, GREEN)
GIVES(cuCtxGetCurrent, uint64_t, getenv("IN_GREEN") ? GREEN : PRIMARY) GIVES(cuCtxGetDevice, int, 0)

static int waits;
int driver_waits(void) { return waits; }

// What every call gives once a kernel has failed an assertion.
static int failure(void) { return getenv("FAILED") ? 710 : 0; }

int cuCtxSynchronize(void) { return __atomic_add_fetch(&waits, 1, __ATOMIC_RELAXED), failure(); }

// Any stream of the program's seems to be captured.
int cuStreamIsCapturing(uint64_t stream, int *out) { return failure() ?: (*out = stream != OWN_STREAM, 0); }
SUCCEEDS(cuStreamQuery)

int cuDeviceGetAttribute(int *out, int attribute) {
    *out = attribute == TEXTURE_ALIGNMENT ? 512 : attribute == HOST_POINTERS || attribute == MPS_ENABLED && getenv("UNDER_MPS");
    return 0;
}

int cuMemAddressReserve(uint64_t *out, uint64_t size, uint64_t alignment, uint64_t hint) {
    static _Atomic uint64_t next = NATIVE + CAPACITY;
    *out = hint ? hint : (next += size) - size;
    return 0;
}

// A stream's handle is that of its context.
int cuStreamGetCtx(uint64_t stream, uint64_t *out) { return stream && stream != OWN_STREAM ? *out = stream, 0 : cuCtxGetCurrent(out); }

int cuStreamGetId(uint64_t stream, uint64_t *out) { return *out = stream + 1, 0; }

// A graph's handle is the number of its nodes, which are kernels.
int cuGraphGetNodes(uint64_t graph, uint64_t *nodes, size_t *count) { return *count = graph, 0; }

static uint64_t watched;
void driver_watch(uint64_t address) { watched = address; }

// Copies reach one page, wherever they aim. That holds the canaries of one small buffer.
static _Atomic char page[4096];
static _Atomic int reads;
int driver_reads(void) { return reads; }
void driver_clear(uint64_t address) { page[address % sizeof page] = 0; }

int cuMemcpyHtoDAsync_v2(uint64_t to, const char *from, size_t count) {
    if (to == watched) puts("written");
    while (count--) page[to++ % sizeof page] = *from++;
    return 0;
}

int cuMemcpyDtoHAsync_v2(char *to, uint64_t from, size_t count) {
    int is_watched = from == watched;
    while (count--) *to++ = page[from++ % sizeof page];
    reads += is_watched;
    return 0;
}

int cuMemCreate(uint64_t *handle, uint64_t size) {
    static _Atomic uint64_t last;
    *handle = ++last;
    return size > CAPACITY ? 2 : 0;
}

int cuMemAlloc_v2(uint64_t *out, uint64_t size) {
    *out = NATIVE;
    return size == 0 ? 1 : size > CAPACITY ? 2 : failure();
}

// It has room where cuMemCreate has none.
int cuMemAllocPitch_v2(uint64_t *out, uint64_t *pitch, uint64_t width) {
    *out = NATIVE, *pitch = width;
    return 0;
}

int cuMemFreeHost(void) { return 1; }

// An ABI from the future, which no hook was written for.
int cuMemAlloc_v9(uint64_t *out) { *out = NATIVE + 9; return 0; }

int cuMemFree_v2(uint64_t address) { return address == 0 || address == NATIVE ? 0 : 1; }

int cuMemsetD8_v2(uint64_t address, char value, uint64_t count) {
    printf("set %llu\n", (unsigned long long)count);
    return 0;
}

int cuGetProcAddress_v2(const char *name, void **out, int version, uint64_t flags, int *why) {
    *out = !strcmp(name, "cuGetProcAddress") ? (void *)cuGetProcAddress_v2
         : version >= 90000                  ? (void *)cuMemAlloc_v9
                                             : (void *)cuMemAlloc_v2;
    return 0;
}

// As another interposer would ask. Nothing after this library defines the name.
int driver_is_last(void) { return dlsym(RTLD_NEXT, "driver_is_last") == NULL && dlsym(RTLD_NEXT, "cuInit") == NULL; }
