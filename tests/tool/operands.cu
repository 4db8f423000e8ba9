// A correct program whose only kernels are those of cuBLAS and cuBLASLt.
//
// flags: --require-checked 100
// says: by operands, 0 by guard pages only
// checked: none
//
// case: pointers
// args: pointers
// flags: --require-checked 100
// exit: 87
// says: is NVIDIA's closed code
// checked: any

#include "../cublas.cuh"

constexpr int SIDE = 128;

int main(int argc, char **) {
    float *a = device_noise<float>(SIDE * SIDE), *c = device_array<float>(SIDE * SIDE);
    void *handle = new_blas_handle();
    if (argc > 1) {
        // The host cannot see these matrices.
        float **inputs = device_copy(&a, 1), **outputs = device_copy(&c, 1);
        CHECK(BLAS(SgemmBatched)(handle, PLAIN, PLAIN, SIDE, SIDE, SIDE, &ONE, inputs, SIDE, inputs, SIDE,
                                 &ZERO, outputs, SIDE, 1));
    } else {
        CHECK(BLAS(Sgemm_v2)(handle, PLAIN, PLAIN, SIDE, SIDE, SIDE, &ONE, a, SIDE, a, SIDE, &ZERO, c, SIDE));
        LtProduct(SIDE, SIDE, SIDE, 1, a).run(a, a, c);
    }
    finish();
}
