// A matrix product steps through one operand by the wrong row length.
//
// finding: out-of-bounds read of 4 bytes in global memory
// at: bug
// says: after a 1024-byte allocation

#include "../bug.cuh"

__global__ void multiply(const float *a, const float *b, float *c, int n, int b_stride) {
    int row = threadIdx.y, column = threadIdx.x;
    float sum = 0;
    for (int k = 0; k < n; k++) {
        sum += a[row * n + k] * b[k * b_stride + column]; // <- bug
    }
    c[row * n + column] = sum;
}

void run(bool bug) {
    float *a = device_array<float>(256), *b = device_array<float>(256);
    multiply<<<1, dim3(16, 16)>>>(a, b, device_array<float>(256), 16, bug ? 17 : 16);
}
