// A bulk copy reads more than the dynamic shared memory of its block.
//
// finding: out-of-bounds read of 128 bytes in shared memory
// at: bug
// says: 96-byte

#include "../../hopper.cuh"
#include "../bug.cuh"

__global__ void flush(int4 *out) {
    extern __shared__ int4 staged[];
    staged[0] = make_int4(1, 2, 3, 4);
    bulk_store(out, staged, 128); // <- bug
}

void run(bool bug) { flush<<<1, 1, bug ? 96 : 128>>>(device_array<int4>(8)); }
