// Memory from `malloc` is given to `cudaFree`.
//
// nvcc: -g
// finding: invalid-free
// at: bug
// checked: any

#include "../bug.cuh"

void run(bool bug) {
    void *host = malloc(400), *device = device_array<char>(400);
    CHECK(cudaFree(bug ? host : device)); // <- bug
    free(host);
}
