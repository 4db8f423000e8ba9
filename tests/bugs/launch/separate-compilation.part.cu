// The kernel of separate-compilation.cu.

__device__ void store_index(int *array, int index);

__global__ void store_each(int *array) { store_index(array, threadIdx.x); }
