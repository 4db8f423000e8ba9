// A kernel picks a buffer from an array in its arguments, and overruns it.
//
// finding: out-of-bounds write of 4 bytes in global memory
// at: bug
// says: 0 bytes after a 60-byte allocation

#include "../bug.cuh"

struct Batch {
    float *tensors[4];
};

__global__ void clear_all(Batch batch) {
    batch.tensors[blockIdx.x][threadIdx.x] = 0; // <- bug
}

void run(bool bug) {
    Batch batch;
    for (int i = 0; i < 4; i++) batch.tensors[i] = device_array<float>(bug && i == 2 ? 15 : 16);
    clear_all<<<4, 16>>>(batch);
}
