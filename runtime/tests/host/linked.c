// A program that links to the stand-in libraries. Its first argument picks a call, and its second
// says by how many elements that oversteps.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../../../include/gpusafe.h"
#include "stand_ins.h"

int cuInit(unsigned), cuMemAlloc_v2(Address *, size_t), cuMemFree_v2(Address), cuStreamBeginCapture_v2(long, int);
int cuMemAddressReserve(Address *, size_t, size_t, Address, long), cuMemMap(Address, size_t, size_t, long, long);

enum { NCCL_FLOAT = 7, COMPUTE_FLOAT = 68 };
static int handle, on_device = 1, communicator[] = {4, 1};
static const float one = 1, zero = 0;

static Address floats(size_t count) {
    Address address;
    cuMemAlloc_v2(&address, 4 * count);
    return address;
}

static int gemm(Address a, int depth, const float *alpha) {
    return cublasSgemm_v2(&handle, 0, 0, 8, 3, depth, alpha, a, 8, floats(99), depth, &zero, floats(24), 8);
}

static int strided(Address a, long stride, long batch) {
    return cublasGemmStridedBatchedEx_64(&handle, 0, 0, 2, 2, 2, &one, a, 0, 2, stride, floats(4), 0, 2, 0, &zero,
                                         floats(99), 0, 2, 4, batch, COMPUTE_FLOAT, -1);
}

static int matmul(int bias, int workspace) {
    long descriptor[40] = {[7] = 4, [8] = floats(bias), [26] = -1}, layout[8] = {0, 0, 4, 4, 4, 1};
    return cublasLtMatmul(&handle, descriptor, &one, floats(16), layout, floats(16), layout, &zero, 0, layout,
                          floats(16), layout, NULL, floats(workspace), 1024, 5);
}

static Address mapped(void) {
    Address address;
    cuMemAddressReserve(&address, 4 << 20, 0, 0, 0), cuMemMap(address, 2 << 20, 0, 1, 0);
    return address + (2 << 20) - 160;
}

// 40 floats in the middle of a pool.
static Address pooled(int is_released) {
    Address address = floats(1024) + 1024;
    gpusafe_register((void *)address, 160);
    if (is_released) gpusafe_release((void *)address);
    return address;
}

int main(int argc, char **argv) {
#define ON(name) if (!strcmp(argv[1], name))
    int extra = atoi(argv[2]), status = -1;
    float host[64];
    if (argc == 3) cuInit(0);
    Address a = floats(40), gathered = floats(40);
    if (strstr(argv[1], "captured")) cuStreamBeginCapture_v2(0x100, 0);
    ON("gemm") status = gemm(a, 5 + extra, &one);
    ON("captured") status = gemm(a, 5 + extra, &one);
    ON("freed") status = (extra && cuMemFree_v2(a), gemm(a, 5, &one));
    ON("pooled") status = gemm(pooled(0), 5 + extra, &one);
    ON("released") status = gemm(pooled(extra), 5, &one);
    ON("dot") status = cublasSdot_v2(&on_device, 20, floats(99), 1, a + 4 + 4 * extra, -2, floats(1));
    ON("result") status = cublasSdot_v2(&on_device, 20, a, 1, a, 1, gathered + 156 + 4 * extra);
    ON("strided") status = strided(a, 4, 10 + extra);
    ON("backwards") status = strided(a + 144, -4, 10 + extra);
    ON("scattered") status = strided(a, (long)(gathered - a) / 4 + 36 + extra, 2);
    ON("mapped") status = gemm(mapped(), 5 + extra, &one);
    ON("batched") status = cublasSgemmBatched(&handle, 0, 0, 2, 2, 2, &one, floats(99), 2, a, 2, &zero, floats(99), 2, 20 + extra);
    ON("bias") status = matmul(4 - extra, 256);
    ON("workspace") status = matmul(4, 256 - extra);
    ON("reduce") status = ncclReduce(floats(99), a, 40 + extra, NCCL_FLOAT, 0, 1, communicator, 5);
    ON("in-place") {
        ncclGroupStart();
        status = ncclAllGather(gathered + 40, gathered, 10 + extra, NCCL_FLOAT, communicator, 5);
        ncclGroupEnd();
    }
    // These are no bugs, whatever their size.
    ON("alpha-zero") status = gemm(a, 5 + extra, &zero);
    ON("host") status = gemm((Address)host, 5 + extra, &one);
    ON("null") status = gemm(0, 5 + extra, &one);
    ON("rejected") status = cublasSgemm_v2(&handle, 0, 0, 99, 99, 99, &one, a, 98, a, 99, &one, a, 99);
    ON("no-handle") status = cublasSgemm_v2(NULL, 0, 0, 99, 99, 99, &one, a, 99, a, 99, &one, a, 99);
    ON("internal") status = cublasSsyrk_v2(&handle, &one, a);
    ON("off-root") status = ncclReduce(floats(99), a, 40 + extra, NCCL_FLOAT, 0, 2, communicator, 5);
    ON("mapped-and-captured") status = gemm(mapped(), 5 + extra, &one);
    printf("status %d\n", status);
    return 3;
}
