// Shared arrays that lie side by side, each used up to both its ends, in a cluster and outside one.

#include <cooperative_groups.h>

#include "../../harness.cuh"

template <bool CLUSTER> __global__ void mix(int *values, int rounds) {
    __shared__ int first, second, front[32], back[33];
    __shared__ char flags[7];
    extern __shared__ int rest[];
    int i = threadIdx.x, *own = values + 32 * blockIdx.x, sum = 0;
    if (i == 0) first = second = back[32] = rounds;
    if (i < 7) flags[i] = i;
    front[i] = back[i] = rest[i] = own[i];
    __syncthreads();
    for (int j = 0; j < rounds; j++) {
        sum += (j & 1 ? front : back)[j] + back[32 - j] * rest[31 - j] + flags[j % 7];
        atomicAdd(j & 2 ? &first : &second, 1);
    }
    for (const int *at = front + 32; at != front + 32 - rounds;) sum ^= *--at;
    __syncthreads();
    if (CLUSTER) {
        auto cluster = cooperative_groups::this_cluster();
        cluster.sync();
        sum += cluster.map_shared_rank(back + 16, cluster.block_rank() ^ 1)[i - 16];
        sum += cluster.map_shared_rank(front + 31, cluster.block_rank())[-i];
        cluster.sync();
    }
    own[i] = sum + first - second;
}

int main() {
    int *values = device_noise<int>(64);
    mix<false><<<2, 32, 128>>>(values, 32);
    cudaLaunchAttribute pair = {.id = cudaLaunchAttributeClusterDimension};
    pair.val.clusterDim = {2, 1, 1};
    cudaLaunchConfig_t config = {2, 32, 128, nullptr, &pair, 1};
    CHECK(cudaLaunchKernelEx(&config, mix<true>, values, 32));
    print_digest("values", values, 64);
}
