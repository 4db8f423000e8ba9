// A pitched image is written one row below its last.
//
// finding: out-of-bounds write of 1 byte in global memory
// at: bug
// says: 0 bytes after

#include "../bug.cuh"

__global__ void paint_column(char *image, size_t pitch) {
    image[threadIdx.x * pitch] = 1; // <- bug
}

void run(bool bug) {
    char *image;
    size_t pitch;
    CHECK(cudaMallocPitch(&image, &pitch, 100, 10));
    paint_column<<<1, bug ? 11 : 10>>>(image, pitch);
}
