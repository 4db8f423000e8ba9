// A result is copied from a buffer that was freed and whose like has been allocated again.
//
// nvcc: -g
// finding: use-after-free read
// at: bug freed
// checked: any

#include "../bug.cuh"

void run(bool bug) {
    int *result = device_array<int>(100), host[100];
    if (bug) CHECK(cudaFree(result)); // <- freed
    device_array<int>(100);
    CHECK(cudaMemcpy(host, result, sizeof host, cudaMemcpyDeviceToHost)); // <- bug
}
