// Asynchronous copies and their barriers, in PTX, as tuned kernels write them.

#pragma once

#include <cuda.h>

#include "harness.cuh"

__device__ inline unsigned shared_address(const void *pointer) {
    return __cvta_generic_to_shared(pointer);
}

__device__ inline void copy_async_16(void *shared, const void *global) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
                 "l"(__cvta_generic_to_global(global))
                 : "memory");
}

__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Orders this thread's ordinary accesses before later bulk copies.
__device__ inline void fence_bulk() { asm volatile("fence.proxy.async;" ::: "memory"); }

__device__ inline void barrier_init(uint64_t *barrier) {
    asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(shared_address(barrier)) : "memory");
}

// Makes a barrier that opens once `size` bytes have arrived.
__device__ inline void barrier_expect(uint64_t *barrier, unsigned size) {
    barrier_init(barrier);
    fence_bulk();
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
                 "r"(size)
                 : "memory");
}

__device__ inline void barrier_wait(uint64_t *barrier) {
    for (unsigned open = 0; !open;) {
        asm volatile("{ .reg .pred open;\n"
                     "mbarrier.try_wait.parity.shared.b64 open, [%1], 0;\n"
                     "selp.u32 %0, 1, 0, open; }"
                     : "=r"(open)
                     : "r"(shared_address(barrier))
                     : "memory");
    }
}

// Copies `size` bytes into shared memory, and waits for them.
__device__ inline void bulk_load(void *shared, const void *global, unsigned size) {
    __shared__ uint64_t barrier;
    barrier_expect(&barrier, size);
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];" ::"r"(shared_address(shared)),
                 "l"(__cvta_generic_to_global(global)), "r"(size), "r"(shared_address(&barrier))
                 : "memory");
    barrier_wait(&barrier);
}

// Copies `size` bytes out of shared memory, and waits until they are written.
__device__ inline void bulk_store(void *global, const void *shared, unsigned size) {
    fence_bulk();
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(
                     __cvta_generic_to_global(global)),
                 "r"(shared_address(shared)), "r"(size)
                 : "memory");
    asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group 0;" ::: "memory");
}

// Loads an 8x8 matrix of 16-bit values. Lanes 0 to 7 each name a row.
__device__ inline unsigned load_matrix(const void *row) {
    unsigned fragment;
    asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];"
                 : "=r"(fragment)
                 : "r"(shared_address(row))
                 : "memory");
    return fragment;
}

__device__ inline void store_matrix(void *row, unsigned fragment) {
    asm volatile("stmatrix.sync.aligned.m8n8.x1.shared.b16 [%0], {%1};" ::"r"(shared_address(row)),
                 "r"(fragment)
                 : "memory");
}

constexpr unsigned BOX = 16;

// Describes a matrix of `float`, to be copied in squares of side `BOX`.
inline CUresult encode_matrix(CUtensorMap *map, float *matrix, uint64_t rows, uint64_t columns) {
    cuuint64_t sides[] = {columns, rows}, row_bytes[] = {columns * sizeof(float)};
    cuuint32_t box[] = {BOX, BOX}, steps[] = {1, 1};
    return cuTensorMapEncodeTiled(map, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 2, matrix, sides, row_bytes,
                                  box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                  CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_NONE,
                                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}
