// A kernel reads a range that the program has unmapped, at once or so many mappings later.
//
// nvcc: -lcuda
// each: 0 50
// finding: use-after-free read of 1 byte
// at: bug

#include "../../driver.cuh"
#include "../bug.cuh"

__global__ void sample(const char *page, char *out) {
    *out = page[100]; // <- bug
}

void run(bool bug) {
    char *page = reserve_granules(1);
    map_granule(page);
    if (bug) unmap_granule(page);
    for (int i = atoi(first_argument); i > 0; i--) map_granule(reserve_granules(1));
    sample<<<1, 1>>>(page, device_array<char>(1));
}
