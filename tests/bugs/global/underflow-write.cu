// A search result of -1 is used as an index.
//
// finding: out-of-bounds write of 8 bytes in global memory
// at: bug
// says: 8 bytes before an 800-byte allocation

#include "../bug.cuh"

__global__ void mark(double *weights, const int *found) {
    weights[*found] = 1; // <- bug
}

void run(bool bug) {
    int found = bug ? -1 : 0;
    mark<<<1, 1>>>(device_array<double>(100), device_copy(&found, 1));
}
