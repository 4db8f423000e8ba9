// A pointer into the middle of a heap object is freed.
//
// finding: invalid-free
// at: bug

#include "../bug.cuh"

__global__ void skip_header(char **slot, int header) {
    char *message = *slot = (char *)malloc(100);
    free(message + header); // <- bug
}

void run(bool bug) { skip_header<<<1, 1>>>(device_array<char *>(1), bug ? 16 : 0); }
