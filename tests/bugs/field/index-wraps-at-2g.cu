// `batch * stride` wraps in 32 bits on a buffer of over 2 GiB, and the store lands far below it.
//
// finding: out-of-bounds write of 1 byte in global memory
// at: bug
// says: before a 2147487744-byte allocation

#include "../bug.cuh"

template <class Index> __global__ void stamp(char *batches, unsigned stride) {
    Index offset = Index(blockIdx.x * stride);
    batches[offset] = 1; // <- bug
}

void run(bool bug) {
    char *batches;
    CHECK(cudaMalloc(&batches, (2ul << 30) + 4096));
    (bug ? stamp<int32_t> : stamp<int64_t>)<<<3, 1>>>(batches, 1 << 30);
}
