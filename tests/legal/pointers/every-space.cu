// One function reads global, shared, local, constant, parameter and heap memory.
//
// case: debug
// nvcc: -G

#include "../../harness.cuh"

struct Table {
    int values[8];
};

__constant__ int CONSTANT[8] = {1, 2, 3, 4, 5, 6, 7, 8};
__device__ int VARIABLE[8] = {8, 7, 6, 5, 4, 3, 2, 1};

__device__ __noinline__ int sum_of(const int *begin, const int *end) {
    int sum = 0;
    while (end != begin) sum = sum * 3 + *--end;
    return sum;
}

__global__ void visit(const int *global, const __grid_constant__ Table table, int *out) {
    __shared__ int shared[8];
    extern __shared__ int dynamic[];
    int local[8], *heap = new int[8];
    for (int i = 0; i < 8; i++) local[i] = heap[i] = global[i] + threadIdx.x;
    shared[threadIdx.x] = dynamic[threadIdx.x] = global[threadIdx.x] * 2;
    __syncthreads();
    const int *all[] = {global, shared, dynamic, local, heap, CONSTANT, VARIABLE, table.values};
    const int *own = all[threadIdx.x];
    out[threadIdx.x] = sum_of(own, own + 8) + own[7];
    delete[] heap;
}

int main() {
    int *out = device_array<int>(8);
    visit<<<1, 8, 8 * sizeof(int)>>>(device_noise<int>(8), {{9, 1, 8, 2, 7, 3, 6, 4}}, out);
    print_digest("out", out, 8);
}
