// Correct but odd uses of pointers. Each kernel runs as one block of 8 threads, with buffers and
// dynamic shared memory of 256 ints each.
#include <cstdint>
#include <cstring>

#define KERNEL(name) extern "C" __global__ void name(int *out, int *a, int *b, int n)
#define OPAQUE __device__ __noinline__
#define T int(threadIdx.x)
#define TWO_SHARED_ARRAYS            \
    __shared__ int x[8], y[8];       \
    x[T] = T, y[T] = 2 * T;          \
    __syncthreads()

extern __shared__ __align__(16) char dynamic[];
__device__ int global1[16] = {1, 2, 3}, global2[16] = {4, 5, 6};
__constant__ int constant1[8] = {1, 2, 3}, constant2[8] = {7, 8};

template <class Value> OPAQUE Value hide(Value value) { return value; }

OPAQUE void fill(int *p, int n) {
    for (int i = 0; i < n; i++) p[i] = i;
}

OPAQUE int sum_from(const int *origin, int first, int last) {
    int sum = 0;
    for (int i = first; i <= last; i++) sum += origin[i];
    return sum;
}

// Reaches an array of 8 through its end and through a 1-based pointer.
__device__ int from_outside(const int *p) {
    return sum_from(p + 8, -8, -1) + sum_from(p - 1, 1, 8) + hide(p + 8)[-1 - T] + hide(p - 1)[T + 1];
}

KERNEL(shared_from_outside) {
    TWO_SHARED_ARRAYS;
    out[T] = from_outside(x) + from_outside(y);
}

KERNEL(local_from_outside) {
    int x[8], y[8];
    fill(x, 8), fill(y, 8);
    out[T] = from_outside(x) + from_outside(y);
}

KERNEL(global_from_outside) {
    out[T] = from_outside(a + 248) + from_outside(b) + from_outside(global1 + 8) + from_outside(global2) +
             from_outside(constant1) + from_outside(constant2);
}

KERNEL(heap_from_outside) {
    int *p = new int[8];
    fill(p, 8);
    out[T] = from_outside(p);
    delete[] p;
}

// Goes back and forth between two buffers in each way that needs no branch.
__device__ int alternate(int *p, int *q, int n) {
    uintptr_t by_xor = uintptr_t(p), by_sum = uintptr_t(p);
    int sum = 0;
    for (int i = 0; i < n; i++) {
        uintptr_t mask = -uintptr_t(i & 1), blend = (uintptr_t(p) & mask) | (uintptr_t(q) & ~mask);
        sum += ((int *)by_xor)[T] + ((int *)by_sum)[T] + ((int *)blend)[T] + p[T + (i & 1) * (q - p)];
        by_xor ^= uintptr_t(p) ^ uintptr_t(q);
        by_sum = uintptr_t(p) + uintptr_t(q) - by_sum;
    }
    return sum;
}

KERNEL(alternate_shared) {
    TWO_SHARED_ARRAYS;
    out[T] = alternate(x, y, n);
}

KERNEL(alternate_global) { out[T] = alternate(a, b, n); }

KERNEL(hidden_distance) {
    TWO_SHARED_ARRAYS;
    out[T] = x[T + (hide(y) - hide(x))];
}

KERNEL(carved) {
    double *first = (double *)((uintptr_t(dynamic + n) + 7) / 8 * 8);
    int *second = (int *)((uintptr_t(first + 8) + 127) & ~uintptr_t(127));
    first[T] = second[T] = T;
    __syncthreads();
    out[T] = first[7 - T] + second[7 - T];
}

struct Record {
    int head, values[6], tail;
};

OPAQUE int around(int *values) {
    Record *record = (Record *)(values - 1);
    return record->head + record->tail;
}

OPAQUE int by_value(Record record) { return sum_from(record.values, 0, 5); }

KERNEL(container_of) {
    Record record{n, {}, 1};
    fill(record.values, 6);
    out[T] = around(record.values) + by_value(record);
}

KERNEL(arrays_that_share_a_slot) {
    {
        int small[4];
        fill(small, 4);
        out[T] = small[T & 3];
    }
    int large[20];
    fill(large, 20);
    out[T] += large[T + 12];
}

KERNEL(rows) {
    int matrix[3][8];
    fill(matrix[0], 24);
    out[T] = from_outside(matrix[1]) + from_outside(matrix[2]) + sum_from(matrix[1], -8, 15);
}

KERNEL(copies) {
    char x[13], y[40];
    memset(y, 1, sizeof y);
    memcpy(x, a, sizeof x);
    memcpy(y + T, x, n % 13);
    out[T] = y[n % 40] + x[n % 13];
}

KERNEL(table_of_every_space) {
    TWO_SHARED_ARRAYS;
    int local[8];
    fill(local, 8);
    const int *table[] = {x, y, local, a, global1, constant1};
    for (int i = 0; i < n; i++) out[T] += table[(i + T) % 6][i & 7];
}

KERNEL(shuffled) {
    TWO_SHARED_ARRAYS;
    out[T] = ((int *)__shfl_xor_sync(0xff, (unsigned long long)(T & 1 ? a : y), 1))[T];
}

__device__ int taken_apart(int *p, int n) {
    uintptr_t packed = hide(uintptr_t(p) | uintptr_t(n) << 48 | 3);
    uintptr_t joined = uintptr_t(hide(unsigned(uintptr_t(p) >> 32))) << 32 | hide(unsigned(uintptr_t(p)));
    return ((int *)(packed & 0xfffffffffffc))[T] + int(packed >> 48) + ((int *)joined)[T] + (hide(p) == p) +
           int(hide(p + 3) - p) + __isLocal(hide(p));
}

KERNEL(packed) {
    int local[8];
    fill(local, 8);
    out[T] = taken_apart(a, n) + taken_apart(local, n);
}

struct Link {
    Link *up;
    int depth;
};

OPAQUE int descend(Link *up, int depth) {
    Link link{up, depth};
    if (depth > 0) return descend(&link, depth - 1) + link.depth;
    int sum = 0;
    for (Link *at = &link; at; at = at->up) sum += at->depth;
    return sum;
}

KERNEL(list_of_frames) { out[T] = descend(nullptr, n % 9); }

struct Left {
    __device__ virtual int left(int *p) { return p[0]; }
};

struct Right {
    int index = 1;
    __device__ virtual int right() { return index; }
};

struct Both : Left, Right {
    int values[3] = {1, 2, 3};
    __device__ int left(int *p) override { return p[1] + values[2]; }
    __device__ int right() override { return values[index]; }
};

KERNEL(two_bases) {
    Both both;
    int local[2] = {1, 2};
    out[T] = hide<Left *>(&both)->left(local) + hide<Right *>(&both)->right();
}

KERNEL(byte_through_its_word) {
    __shared__ __align__(4) unsigned char bytes[8];
    bytes[T] = 0;
    __syncthreads();
    uintptr_t at = uintptr_t(bytes + T);
    atomicAdd((unsigned *)(at & ~uintptr_t(3)), 1u << 8 * (at & 3));
    __syncthreads();
    out[T] = bytes[T];
}
