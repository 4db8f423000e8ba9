// Kernels launch kernels, with pointers into the middle of a buffer and to the device heap.
//
// nvcc: -rdc=true
// without-ptx: checked: some

#include "../../harness.cuh"

__global__ void leaf(int *values, const int *amount) { values[threadIdx.x] += *amount; }

__global__ void split(int *values, int count) {
    if (count <= 16) {
        leaf<<<1, count>>>(values, new int(count));
        return;
    }
    split<<<1, 1>>>(values, count / 2);
    split<<<1, 1>>>(values + count / 2, count - count / 2);
}

int main() {
    int *values = device_noise<int>(101);
    split<<<1, 1>>>(values, 101);
    print_digest("values", values, 101);
}
