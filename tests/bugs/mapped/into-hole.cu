// A store lands in the hole between two mapped parts of a reserved range.
//
// nvcc: -g -lcuda
// finding: out-of-bounds write
// at: launched

#include "../../driver.cuh"
#include "../bug.cuh"

__global__ void stamp_page(char *table, size_t page) { table[page * GRANULE] = 1; }

void run(bool bug) {
    char *table = reserve_granules(3);
    map_granule(table);
    map_granule(table + 2 * GRANULE);
    stamp_page<<<1, 1>>>(table, bug ? 1 : 2); // <- launched
    CHECK(cudaDeviceSynchronize());
}
