// cuBLAS and cuBLASLt, loaded at run time, so that a test builds without them.

#pragma once

#include <dlfcn.h>

#include "harness.cuh"

enum { PLAIN, TRANSPOSED };
enum { COMPUTE_FLOAT = 68, ANY_ALGORITHM = -1 };
inline const float ZERO = 0, ONE = 1;

// A function of either library, with the types of the arguments that it is given. Those must be the
// documented ones: a stride, for one, is a `long`.
struct BlasFunction {
    void *address;

    explicit BlasFunction(const char *name) {
        static void *library = dlopen("libcublas.so.13", RTLD_NOW | RTLD_LOCAL);
        if (!library) skip("cuBLAS is not installed");
        REQUIRE(address = dlsym(library, name));
    }

    template <class... Arguments> int operator()(Arguments... arguments) const {
        return ((int (*)(Arguments...))address)(arguments...);
    }
};

#define BLAS(name) BlasFunction("cublas" #name)

inline void *new_blas_handle() {
    void *handle;
    CHECK(BLAS(Create_v2)(&handle));
    return handle;
}

// `D = A * B + bias` in cuBLASLt, on tightly packed floats in column order.
struct LtProduct {
    enum { BATCH_COUNT = 5, BATCH_STRIDE = 6 };
    enum { EPILOGUE = 7, BIAS_POINTER = 8, EPILOGUE_BIAS = 4 };
    static constexpr size_t WORKSPACE_BYTES = 4 << 20;

    void *handle, *descriptor, *a_layout, *b_layout, *d_layout;
    char *workspace = device_array<char>(WORKSPACE_BYTES);

    LtProduct(long m, long n, long k, int batch, const float *bias)
        : a_layout(layout(m, k, batch)), b_layout(layout(k, n, batch)), d_layout(layout(m, n, batch)) {
        CHECK(BLAS(LtCreate)(&handle));
        CHECK(BLAS(LtMatmulDescCreate)(&descriptor, COMPUTE_FLOAT, CUDA_R_32F));
        if (!bias) return;
        int epilogue = EPILOGUE_BIAS;
        CHECK(BLAS(LtMatmulDescSetAttribute)(descriptor, EPILOGUE, &epilogue, sizeof epilogue));
        CHECK(BLAS(LtMatmulDescSetAttribute)(descriptor, BIAS_POINTER, &bias, sizeof bias));
    }

    static void *layout(long rows, long columns, int batch) {
        void *layout;
        long stride = rows * columns;
        CHECK(BLAS(LtMatrixLayoutCreate)(&layout, CUDA_R_32F, rows, columns, rows));
        CHECK(BLAS(LtMatrixLayoutSetAttribute)(layout, BATCH_COUNT, &batch, sizeof batch));
        CHECK(BLAS(LtMatrixLayoutSetAttribute)(layout, BATCH_STRIDE, &stride, sizeof stride));
        return layout;
    }

    void run(const float *a, const float *b, float *d) const {
        CHECK(BLAS(LtMatmul)(handle, descriptor, &ONE, a, a_layout, b, b_layout, &ZERO, d, d_layout, d,
                             d_layout, nullptr, workspace, WORKSPACE_BYTES, nullptr));
    }
};
