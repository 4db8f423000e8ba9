// A store runs from one shared array into the next, through a pointer whose origin no code shows.
//
// each: loaded returned lent indirect in-struct into-dynamic past-last
// finding: out-of-bounds write of 4 bytes in shared memory
// at: bug
// says: 0 bytes after
// says: 64-byte
// without-ptx loaded returned lent indirect in-struct into-dynamic: missed: a generic pointer has the bounds of all shared memory
// without-ptx past-last: finding: out-of-bounds write of 4 bytes in shared memory

#include "../bug.cuh"

struct View {
    int *data;
};

__device__ __forceinline__ void mark(int *array, int index) {
    array[index] = 1; // <- bug
}

__device__ __noinline__ int *either(int *one, int *other, bool first) { return first ? one : other; }
__device__ __noinline__ void mark_view(const View *view, int index) { mark(view->data, index); }
__device__ void mark_array(int *array, int index) { mark(array, index); }
__device__ void (*MARK)(int *, int) = mark_array;

__device__ __noinline__ int *lend(int *other, bool own) {
    __shared__ int lent[16];
    return own ? lent : other;
}

enum Way { LOADED, RETURNED, LENT, INDIRECT, IN_STRUCT };

template <Way WAY> __global__ void stage(int *out, int which, int index) {
    __shared__ int front[16], back[16];
    __shared__ int *volatile arrays[3];
    extern __shared__ int rest[];
    front[threadIdx.x] = back[threadIdx.x] = rest[threadIdx.x] = 0;
    arrays[0] = front, arrays[1] = back, arrays[2] = rest;
    __syncthreads();
    View view = {which ? back : front};
    if (WAY == LOADED) mark(arrays[which], index);
    if (WAY == RETURNED) mark(either(front, out, which == 0), index);
    if (WAY == LENT) mark(lend(out, which == 0), index);
    if (WAY == INDIRECT) MARK(view.data, index);
    if (WAY == IN_STRUCT) mark_view(&view, index);
    __syncthreads();
    out[threadIdx.x] = front[15 - threadIdx.x] + back[15 - threadIdx.x] + rest[15 - threadIdx.x];
}

const struct {
    const char *name;
    void (*kernel)(int *, int, int);
    int which;
} WAYS[] = {
    {"loaded", stage<LOADED>, 0},       {"returned", stage<RETURNED>, 0},
    {"indirect", stage<INDIRECT>, 0},   {"in-struct", stage<IN_STRUCT>, 0},
    {"into-dynamic", stage<LOADED>, 1}, {"past-last", stage<LOADED>, 2},
    {"lent", stage<LENT>, 0},
};

void run(bool bug) {
    auto &way = chosen(WAYS);
    way.kernel<<<1, 16, 64>>>(device_array<int>(16), way.which, bug ? 16 : 15);
}
