// Stand-ins for cuBLAS, cuBLASLt and NCCL. Each call prints the copy that it reached and its last
// argument, and touches no operand.

#include "stand_ins.h"

#include <stdio.h>
#include <string.h>

#define REACHED(last) (printf("%s %d %ld\n", __func__, COPY, (long)(last)), STAND_IN_STATUS)

#ifdef CUBLAS
// A handle points to its pointer mode.
int cublasGetPointerMode_v2(int *handle, int *mode) { return *mode = *handle, 0; }

int cublasSgemm_v2(int *handle, int ta, int tb, int m, int n, int k, const float *alpha, Address a,
                   int lda, Address b, int ldb, const float *beta, Address c, int ldc) {
    return REACHED(ldc);
}

int cublasSdot_v2(int *handle, int n, Address x, int incx, Address y, int incy, Address result) { return REACHED(incy); }

// Calls an export of its own with an operand that is too short.
int cublasSgemmBatched(int *handle, int ta, int tb, int m, int n, int k, const float *alpha, Address a,
                       int lda, Address b, int ldb, const float *beta, Address c, int ldc, int batch) {
    cublasSgemm_v2(handle, 0, 0, 999, 1, 1, alpha, a, 999, b, 1, beta, c, 999);
    return REACHED(batch);
}

// Likewise, from a function that gpusafe does not know.
int cublasSsyrk_v2(int *handle, const float *alpha, Address a) {
    cublasSgemm_v2(handle, 0, 0, 999, 1, 1, alpha, a, 999, a, 1, alpha, a, 999);
    return REACHED(0);
}

int cublasGemmStridedBatchedEx_64(int *handle, int ta, int tb, long m, long n, long k, const float *alpha,
                                  Address a, int a_type, long lda, long a_stride, Address b, int b_type,
                                  long ldb, long b_stride, const float *beta, Address c, int c_type,
                                  long ldc, long c_stride, long batch, int compute_type, int algorithm) {
    return REACHED(algorithm);
}
#endif

#ifdef CUBLAS_LT
// A descriptor is an array of its attributes. As in an old version, a layout has no batch mode.
int cublasLtMatmulDescGetAttribute(long *descriptor, int attribute, void *out, size_t size) {
    return memcpy(out, &descriptor[attribute], size), 0;
}

int cublasLtMatrixLayoutGetAttribute(long *layout, int attribute, void *out, size_t size) {
    return attribute > 7 ? 7 : (memcpy(out, &layout[attribute], size), 0);
}

int cublasLtMatmul(void *handle, long *descriptor, const float *alpha, Address a, long *a_layout, Address b,
                   long *b_layout, const float *beta, Address c, long *c_layout, Address d, long *d_layout,
                   void *algorithm, Address workspace, size_t workspace_bytes, long stream) {
    return REACHED(stream);
}
#endif

#ifdef NCCL
// A communicator is the number of ranks, then this one.
int ncclCommCount(int *communicator, int *out) { return *out = communicator[0], 0; }
int ncclCommUserRank(int *communicator, int *out) { return *out = communicator[1], 0; }
int ncclGroupStart(void) { return REACHED(0); }
int ncclGroupEnd(void) { return REACHED(0); }

int ncclAllGather(Address from, Address to, size_t count, int type, int *communicator, long stream) {
    return REACHED(stream);
}

int ncclReduce(Address from, Address to, size_t count, int type, int op, int root, int *communicator, long stream) {
    return REACHED(stream);
}
#endif
