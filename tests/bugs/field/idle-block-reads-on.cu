// More blocks are launched than there are requests. The idle ones clamp their index one too high.
// After deepseek-ai/DeepGEMM#344.
//
// finding: out-of-bounds read of 4 bytes in global memory
// at: bug
// says: at plan_work
// says: 0 bytes after a 96-byte allocation

#include "../bug.cuh"

__global__ void plan_work(const int *tokens, unsigned last, int *tiles) {
    tiles[blockIdx.x] = tokens[min(blockIdx.x, last)] / 16 + 1; // <- bug
}

void run(bool bug) {
    plan_work<<<100, 1>>>(device_array<int>(24), bug ? 24 : 23, device_array<int>(100));
}
