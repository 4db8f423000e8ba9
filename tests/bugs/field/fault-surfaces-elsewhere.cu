// One kernel takes a matrix to be square; natively a later, innocent call would get the error.
//
// finding: out-of-bounds write of 4 bytes in global memory
// at: bug
// says: set_diagonal(float*, int)
// says: after a 262144-byte allocation

#include "../bug.cuh"

__global__ void set_diagonal(float *matrix, int columns) {
    int i = thread_index();
    matrix[size_t(i) * columns + i] = 1; // <- bug
}

__global__ void innocent(float *matrix) { matrix[threadIdx.x] *= 2; }

void run(bool bug) {
    int rows = 32, columns = 2048;
    float *matrix = device_array<float>(rows * columns);
    set_diagonal<<<(bug ? columns : rows) / 32, 32>>>(matrix, columns);
    innocent<<<1, 32>>>(matrix);
}
