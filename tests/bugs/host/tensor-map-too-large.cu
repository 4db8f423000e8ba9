// A tensor map describes one row more than its allocation has.
//
// nvcc: -g -lcuda
// finding: tensor-map-out-of-bounds
// at: bug
// says: 7936-byte allocation
// checked: any

#include "../../hopper.cuh"
#include "../bug.cuh"

void run(bool bug) {
    CUtensorMap map;
    float *matrix = device_array<float>(31 * 64);
    CHECK(encode_matrix(&map, matrix, bug ? 32 : 31, 64)); // <- bug
}
