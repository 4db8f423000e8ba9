// Groups of `wgmma` that start while the one before still runs. The last product of every other
// group reads the last byte of the launch's shared memory.
//
// nvcc: -gencode arch=compute_90a,code=sm_90a -gencode arch=compute_90a,code=compute_90a -lineinfo
// without-ptx: checked: some

#include "../../hopper.cuh"

constexpr unsigned LEFT = 64 * 128, RIGHT = 8 * 128, STAGE = LEFT + RIGHT, STAGES = 2;

// Lines of 128 bytes, swizzled, in groups of eight.
__device__ uint64_t describe(const void *matrix) {
    return (shared_address(matrix) & 0x3ffff) >> 4 | 1ul << 16 | 64ul << 32 | 1ul << 62;
}

__global__ void multiply(float4 *out, int rounds) {
    extern __shared__ __align__(1024) unsigned tiles[];
    // Pairs of 16-bit numbers from 1 to 1.75.
    for (unsigned i = threadIdx.x; i < STAGES * STAGE / 4; i += 128) tiles[i] = 0x3c003c00 + i % 7 % 4 * 0x1000100;
    fence_bulk();
    __syncthreads();
    float4 d = {};
#pragma unroll 1
    for (int round = 0; round < rounds; round++) {
        const unsigned *left = tiles + round % STAGES * STAGE / 4;
        uint64_t a = describe(left), b = describe(left + LEFT / 4);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        for (int step = 0; step < 4; step++) {
            asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;"
                         : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w)
                         : "l"(a + 2 * step), "l"(b + 2 * step)
                         : "memory");
        }
        asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 1;" ::: "memory");
    }
    asm volatile("wgmma.wait_group.sync.aligned 0;" : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w)::"memory");
    out[blockIdx.x * 128 + threadIdx.x] = d;
}

int main() {
    constexpr int BLOCKS = 256;
    float4 *out = device_array<float4>(BLOCKS * 128);
    multiply<<<BLOCKS, 128, STAGES * STAGE>>>(out, 100);
    REQUIRE(read_back(out).x >= 100 * 64);
    print_digest("products", out, BLOCKS * 128);
    finish();
}
