// Shared memory carved up, aliased, swizzled, read from its end, and declared outside any kernel.
//
// case: debug
// nvcc: -G

#include "../../harness.cuh"

__shared__ int COMMON[32];

__device__ __noinline__ int from_neighbour(int value) {
    __shared__ int mailbox[32];
    mailbox[threadIdx.x] = value;
    __syncthreads();
    const int *end = mailbox + 32;
    return end[-1 - int(threadIdx.x)] + COMMON[threadIdx.x ^ 1];
}

__global__ void carve(int *values) {
    extern __shared__ double reals[];
    extern __shared__ char bytes[];
    int i = threadIdx.x, *integers = (int *)(reals + 32);
    COMMON[i] = reals[i] = integers[i] = bytes[32 * 12 + i] = values[i];
    __syncthreads();
    values[i] = reals[31 - i] + integers[i / 2] + bytes[32 * 13 - 1] + from_neighbour(i);
}

__global__ void ping_pong(int *values, int rounds) {
    __shared__ int even[32], odd[32], tile[32][32];
    int i = threadIdx.x, *from = even - 1, *to = odd - 1;
    COMMON[i] = even[i] = values[i];
    for (int round = 0; round < rounds; round++) {
        __syncthreads();
        tile[round][i ^ round] = to[i + 1] = from[i + 1] + from[32 - i];
        int *written = to;
        to = from;
        from = written;
    }
    int mirrored = from_neighbour(from[i + 1]);
    values[i] = mirrored + (&tile[0][0])[rounds * 32 - 1 - i];
}

int main() {
    int *values = device_noise<int>(32);
    carve<<<1, 32, 32 * 13>>>(values);
    ping_pong<<<1, 32>>>(values, 5);
    print_digest("values", values, 32);
}
