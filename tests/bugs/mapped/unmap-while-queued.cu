// A range is unmapped while a checked kernel that will write it waits behind other kernels.
// After vllm-project/vllm#43020.
//
// nvcc: -g -lcuda
// finding: use-after-free write
// at: bug
// says: fill_weights

#include "../../driver.cuh"
#include "../../stall.cuh"
#include "../bug.cuh"

__global__ void fill_weights(char *weights) { weights[threadIdx.x] = 1; }

void run(bool bug) {
    char *weights = reserve_granules(1);
    map_granule(weights);
    fill_weights<<<1, 32>>>(weights);
    stall<<<1, 1>>>(1500);
    fill_weights<<<1, 32>>>(weights); // <- bug
    if (!bug) finish();
    unmap_granule(weights);
}
