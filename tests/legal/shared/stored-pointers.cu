// Pointers to shared arrays go through memory and indirect calls, as end pointers, 1-based ones and
// shifted ones. Kernels with different layouts share the functions, and run together.
//
// case: debug
// nvcc: -G

#include "../../harness.cuh"

#pragma nv_diag_suppress 170 // A pointer lies outside its array.

__device__ int sum_range(const int *base, int from, int to) {
    int sum = 0;
    for (int i = from; i < to; i++) sum = sum * 3 + base[i];
    return sum;
}

__device__ int (*SUM)(const int *, int, int) = sum_range;
__device__ unsigned long long CURSORS[512];

__device__ __noinline__ const int *shifted(const int *pointer, int by) { return pointer + by; }
__device__ __noinline__ const int *lowered(const int *pointer, int by) { return pointer - by; }
__device__ __noinline__ const int *raised(const int *pointer, unsigned by) { return pointer + by; }
__device__ __noinline__ const int *previous(const int *pointer) { return pointer - 1; }

enum Way {
    PLAIN, END, ONE_BASED, BY_BLOCK, END_BY_CALL, ONE_BASED_BY_CALL, LOWERED, DISTANCE,
    RAISED, PREVIOUS, FAR_BELOW, FAR_ABOVE, BUMPED, NARROW, LAST_BYTE, WAYS
};

template <Way WAY, int COUNT>
__global__ void sum_middle(const int *in, int *out, int one, size_t bytes) {
    __shared__ int before[COUNT], middle[COUNT];
    extern __shared__ int after[];
    int own = threadIdx.x, first = blockIdx.x * COUNT;
    before[own] = in[own], middle[own] = in[own + 1], after[own] = in[own + 2];
    __syncthreads();
    int sum = SUM(before, 0, COUNT) + SUM(middle, 0, COUNT) + SUM(after, 0, COUNT);
    if (WAY == END) sum += SUM(before + COUNT, -COUNT, 0) + SUM(middle + COUNT, -COUNT, 0);
    if (WAY == ONE_BASED) sum += SUM(middle - 1, 1, COUNT + 1) + SUM(after - 1, 1, COUNT + 1);
    if (WAY == BY_BLOCK) sum += SUM(middle - first, first, first + COUNT);
    if (WAY >= END_BY_CALL) {
        const int *volatile kept[] = {before, middle, after, in};
        const int *start = kept[one], *other = kept[one + 1];
        if (WAY == END_BY_CALL) sum += SUM(shifted(start, one * COUNT), -COUNT, 0);
        if (WAY == ONE_BASED_BY_CALL) sum += SUM(shifted(start, -one), 1, COUNT + 1);
        if (WAY == LOWERED) sum += SUM(lowered(start, first), first, first + COUNT);
        if (WAY == DISTANCE) sum += start[other - start + own];
        if (WAY == RAISED) sum += SUM(raised(start, one * COUNT), -COUNT, 0);
        if (WAY == PREVIOUS) sum += SUM(previous(start), 1, COUNT + 1);
        if (WAY == FAR_BELOW) sum += SUM(shifted(start, -first), first, first + COUNT);
        if (WAY == FAR_ABOVE) sum += SUM(raised(start, one * 3 * COUNT / 2), -3 * COUNT / 2, -COUNT);
        if (WAY == BUMPED) {
            unsigned long long *cursor = &CURSORS[thread_index()];
            *reinterpret_cast<const int *volatile *>(cursor) = start;
            atomicAdd(cursor, 3 * COUNT / 2 * sizeof(int));
            sum += SUM(*reinterpret_cast<const int *volatile *>(cursor), -3 * COUNT / 2, -COUNT);
        }
        if (WAY == NARROW) {
            volatile unsigned below = __cvta_generic_to_shared(middle) - COUNT * sizeof(int);
            sum += SUM(static_cast<const int *>(__cvta_shared_to_generic(below)), COUNT, 2 * COUNT);
        }
        if (WAY == LAST_BYTE) sum += reinterpret_cast<const unsigned char *>(start)[bytes - 1];
    }
    out[thread_index()] = sum;
}

template <Way WAY, int COUNT> void launch(const int *in, int *out) {
    sum_middle<WAY, COUNT><<<3, COUNT, COUNT * sizeof(int), new_stream()>>>(
        in, out + WAY * 512, 1, COUNT * sizeof(int));
}

int main() {
    const int *in = device_noise<int>(200);
    int *out = device_array<int>(WAYS * 512);
    launch<PLAIN, 4>(in, out);
    launch<END, 32>(in, out);
    launch<ONE_BASED, 8>(in, out);
    launch<BY_BLOCK, 128>(in, out);
    launch<END_BY_CALL, 96>(in, out);
    launch<ONE_BASED_BY_CALL, 100>(in, out);
    launch<LOWERED, 128>(in, out);
    launch<DISTANCE, 16>(in, out);
    launch<RAISED, 96>(in, out);
    launch<PREVIOUS, 100>(in, out);
    launch<FAR_BELOW, 128>(in, out);
    launch<FAR_ABOVE, 128>(in, out);
    launch<BUMPED, 128>(in, out);
    launch<NARROW, 128>(in, out);
    launch<LAST_BYTE, 64>(in, out);
    print_digest("out", out, WAYS * 512);
}
