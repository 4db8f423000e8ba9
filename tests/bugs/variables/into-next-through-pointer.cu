// A store leaves a `__device__` array for where its neighbour would lie, through a pointer whose
// origin the compiler cannot see.
//
// each: argument loaded returned below
// finding: out-of-bounds write of 4 bytes in global memory
// at: bug
// says: COUNTS
// says: 1024-byte
// without-ptx: missed: variables touch, and a pointer to one may be meant for the next

#include "../bug.cuh"

__device__ int BEFORE[256], COUNTS[256], AFTER[256];
__device__ int *TABLE[] = {BEFORE, COUNTS, AFTER};

__device__ __noinline__ int *row(int index) { return TABLE[index]; }

enum Way { ARGUMENT, LOADED, RETURNED };

template <Way WAY> __global__ void reset(int *given, int index, int slot) {
    int *counts = WAY == ARGUMENT ? given : WAY == LOADED ? TABLE[index] : row(index);
    counts[slot] = 0; // <- bug
}

const struct {
    const char *name;
    void (*kernel)(int *, int, int);
    int bad, good;
} WAYS[] = {
    {"argument", reset<ARGUMENT>, 256, 255},
    {"loaded", reset<LOADED>, 256, 255},
    {"returned", reset<RETURNED>, 256, 255},
    {"below", reset<LOADED>, -1, 0},
};

void run(bool bug) {
    int *counts;
    CHECK(cudaGetSymbolAddress((void **)&counts, COUNTS));
    chosen(WAYS).kernel<<<1, 1>>>(counts, 1, bug ? chosen(WAYS).bad : chosen(WAYS).good);
}
