// A grid-stride loop over a large buffer is given too great a count.
//
// finding: out-of-bounds write of 4 bytes in global memory
// at: bug
// says: 0 bytes after a 12000004-byte allocation

#include "../bug.cuh"

__global__ void set_all(float *out, size_t count) {
    for (size_t i = thread_index(); i < count; i += gridDim.x * blockDim.x) {
        out[i] = 1; // <- bug
    }
}

void run(bool bug) { set_all<<<64, 256>>>(device_array<float>(3'000'001), 3'000'001 + bug); }
