// A store runs off one local array, where the next one in the frame begins.
//
// finding: out-of-bounds write of 4 bytes in local memory
// at: bug
// says: 0 bytes after
// says: 32-byte
// without-ptx: missed: the arrays of one frame have no bounds of their own
//
// case: debug
// nvcc: -G
// finding: out-of-bounds write of 4 bytes in local memory
// at: bug

#include "../bug.cuh"

__global__ void tally(int *out, int slot, int pick) {
    int before[8] = {}, counts[8] = {}, after[8] = {};
    before[pick] = after[pick] = slot;
    counts[slot] = 1; // <- bug
    *out = before[*out] + counts[*out] + after[*out];
}

void run(bool bug) { tally<<<1, 1>>>(device_array<int>(1), bug ? 8 : 7, 3); }
