// Odd-sized products by cuBLAS, whose kernels have no PTX, between kernels that have.
//
// checked: some

#include <dlfcn.h>

#include "../../harness.cuh"

__global__ void halve(float *values, int count) {
    if (thread_index() < count) values[thread_index()] /= 2;
}

int main() {
    void *library = dlopen("libcublas.so.13", RTLD_NOW);
    if (!library) skip("cuBLAS is not installed");
    using Gemm = int(void *, int, int, int, int, int, const float *, const float *, int,
                     const float *, int, const float *, float *, int);
    auto create = (int (*)(void **))dlsym(library, "cublasCreate_v2");
    auto gemm = (Gemm *)dlsym(library, "cublasSgemm_v2");
    void *handle;
    CHECK(create(&handle));
    for (int m : {3, 129, 1001}) {
        int n = m + 2, k = m + 4;
        float one = 1, zero = 0;
        float *a = device_noise<float>(m * k), *b = device_noise<float>(k * n);
        float *c = device_array<float>(m * n);
        CHECK(gemm(handle, 0, 0, m, n, k, &one, a, m, b, k, &zero, c, m));
        halve<<<m * n / 256 + 1, 256>>>(c, m * n);
        print_digest("product", c, m * n);
    }
}
