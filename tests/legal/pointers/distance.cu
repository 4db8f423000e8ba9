// One buffer is reached from another by adding the distance between them, as batched calls do.

#include "../../harness.cuh"

__global__ void strided_batch(float *first, long stride, float factor) {
    float &cell = first[blockIdx.x * stride + threadIdx.x];
    cell = cell * factor + 0.1f;
}

__global__ void relocate(char *old_base, char *new_base, float *const *pointer) {
    ((float *)((char *)*pointer + (new_base - old_base)))[threadIdx.x] += 1;
}

__global__ void self_relative(const long *offset) {
    ((float *)((char *)offset + *offset))[threadIdx.x] *= 3;
}

int main() {
    float *a = device_noise<float>(64), *b = device_noise<float>(64);
    float *large = device_noise<float>(1 << 20), *managed;
    CHECK(cudaMallocManaged(&managed, 64 * sizeof(float)));
    CHECK(cudaMemset(managed, 0, 64 * sizeof(float)));
    for (float *other : {b, large, managed}) {
        strided_batch<<<2, 64>>>(a, other - a, 0.7f);
        relocate<<<1, 64>>>((char *)a, (char *)other, device_copy(&a, 1));
        long *offset = device_array<long>(1), distance = (char *)other - (char *)offset;
        CHECK(cudaMemcpy(offset, &distance, sizeof distance, cudaMemcpyHostToDevice));
        self_relative<<<1, 64>>>(offset);
        print_digest("other", other, 64);
    }
    print_digest("first", a, 64);
}
