// A driver-API program launches its own PTX with one thread too many.
//
// nvcc: -g -lcuda
// finding: out-of-bounds write of 4 bytes in global memory
// at: launched
// says: thread (20,0,0)
// says: 0 bytes after an 80-byte allocation

#include "../../driver.cuh"
#include "../bug.cuh"

void run(bool bug) {
    new_context();
    CUdeviceptr out;
    CHECK(cuMemAlloc(&out, 20 * sizeof(int)));
    launch_ramp(load_ramp(), bug ? 21 : 20, out, 0); // <- launched
    CHECK(cuCtxSynchronize());
}
