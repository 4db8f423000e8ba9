__global__ void scale(float *values, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i <= count)
        values[i] = 2.0f * i;
}
