// A loop reads past a buffer that the program's own pool carved, into its live neighbour.
//
// each: header nvtx
// finding: out-of-bounds read of 4 bytes
// at: bug
// says: after a 4096-byte allocation
// without-ptx: missed: only PTX tells this pointer from a biased one to the neighbour
//
// case: strict
// args: header
// flags: --provenance strict
// finding: out-of-bounds read of 4 bytes
// at: bug
//
// case: continuing
// args: header
// flags: --on-error continue
// finding: out-of-bounds read of 4 bytes
// at: bug
// without-ptx: missed: only PTX tells this pointer from a biased one to the neighbour

#include "../../pools.cuh"
#include "../bug.cuh"

__global__ void sum(const float *in, int count, float *out) {
    float sum = 0;
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
        sum += in[i]; // <- bug
    }
    atomicAdd(out, sum);
}

void run(bool bug) {
    float *pool = device_array<float>(1 << 16);
    chosen(ANNOTATIONS).add(pool, 4096);
    chosen(ANNOTATIONS).add(pool + 1024, 8192);
    sum<<<1, 256>>>(pool, bug ? 1280 : 1024, device_array<float>(1));
}
