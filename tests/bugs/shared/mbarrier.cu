// A pipeline sets up one barrier more than it has stages.
//
// finding: of 8 bytes in shared memory
// at: bug
// says: out-of-bounds
// says: 0 bytes after
// without-ptx: missed: the address of an mbarrier is not checked
// without-ptx: checked: some

#include "../../hopper.cuh"
#include "../bug.cuh"

__global__ void set_up() {
    __shared__ uint64_t barriers[4];
    barrier_init(barriers + threadIdx.x); // <- bug
}

void run(bool bug) { set_up<<<1, bug ? 5 : 4>>>(); }
