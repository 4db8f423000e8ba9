// A copy starts one element before its device buffer.
//
// nvcc: -g
// finding: out-of-bounds read
// at: bug
// says: 4 bytes before a 400-byte allocation
// checked: any

#include "../bug.cuh"

void run(bool bug) {
    int *values = device_array<int>(100), host[10];
    CHECK(cudaMemcpy(host, values - bug, sizeof host, cudaMemcpyDeviceToHost)); // <- bug
}
