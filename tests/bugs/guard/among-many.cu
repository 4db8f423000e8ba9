// One of 200 queued launches without checks faults. All are given the buffer, or only that one.
//
// nvcc: -g
// flags: --mode guard
// args: all
// finding: out-of-bounds write
// at: bug
// says: guilty
// never: early
// never: late
// checked: none
//
// case: given
// flags: --mode guard
// args: one
// finding: out-of-bounds write
// says: most likely by this launch, which was given that allocation:
// says: guilty
// checked: none

#include <initializer_list>

#include "../../stall.cuh"
#include "../bug.cuh"

__global__ void early(int *buffer) { buffer[0]++; }
__global__ void beside(int *buffer) { buffer[1]++; }
__global__ void guilty(int *buffer, int index) { buffer[index] = 1; }
__global__ void late(int *buffer) { buffer[2]++; }

void run(bool bug) {
    int *buffer = device_array<int>(2048);
    int *other = strcmp(first_argument, "all") == 0 ? buffer : device_array<int>(2048);
    // CUDA may wait for the GPU as it loads a kernel, so the first round is harmless.
    for (int index : {0, bug ? 2058 : 2047}) {
        finish();
        stall<<<1, 1>>>(50);
        for (int i = 0; i < 90; i++) early<<<1, 1>>>(other);
        for (int i = 0; i < 10; i++) beside<<<1, 1>>>(other);
        guilty<<<1, 1>>>(buffer, index); // <- bug
        for (int i = 0; i < 10; i++) beside<<<1, 1>>>(other);
        for (int i = 0; i < 90; i++) late<<<1, 1>>>(other);
    }
}
