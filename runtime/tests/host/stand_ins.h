// The functions of the stand-ins for NVIDIA's libraries.

#include <stddef.h>
#include <stdint.h>

// What each returns, so that a call which gpusafe answers itself can be told apart.
#define STAND_IN_STATUS 42

typedef uint64_t Address;
typedef int Gemm(int *, int, int, int, int, int, const float *, Address, int, Address, int, const float *, Address, int);

Gemm cublasSgemm_v2;
int cublasSgemmBatched(int *, int, int, int, int, int, const float *, Address, int, Address, int, const float *,
                       Address, int, int);
int cublasSdot_v2(int *, int, Address, int, Address, int, Address);
int cublasSsyrk_v2(int *, const float *, Address);
int cublasGemmStridedBatchedEx_64(int *, int, int, long, long, long, const float *, Address, int, long, long, Address,
                                  int, long, long, const float *, Address, int, long, long, long, int, int);
int cublasLtMatmul(void *, long *, const float *, Address, long *, Address, long *, const float *, Address, long *,
                   Address, long *, void *, Address, size_t, long);
int ncclGroupStart(void), ncclGroupEnd(void);
int ncclAllGather(Address, Address, size_t, int, int *, long);
int ncclReduce(Address, Address, size_t, int, int, int, int *, long);
