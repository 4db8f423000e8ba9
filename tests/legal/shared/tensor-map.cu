// TMA loads tiles of a matrix, among them those that hang over its edges.
//
// nvcc: -lcuda
// checked: some

#include "../../hopper.cuh"

__global__ void load_tiles(const __grid_constant__ CUtensorMap map, float *out) {
    __shared__ alignas(128) float tile[BOX * BOX];
    __shared__ uint64_t barrier;
    if (threadIdx.x == 0) {
        barrier_expect(&barrier, sizeof tile);
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(tile)),
                     "l"(&map), "r"(blockIdx.x % 3 * BOX), "r"(blockIdx.x / 3 * BOX),
                     "r"(shared_address(&barrier))
                     : "memory");
    }
    __syncthreads();
    barrier_wait(&barrier);
    out[thread_index()] = tile[threadIdx.x];
}

int main() {
    float *out = device_array<float>(6 * BOX * BOX);
    CUtensorMap map;
    CHECK(encode_matrix(&map, device_noise<float>(21 * 36), 21, 36));
    load_tiles<<<6, BOX * BOX>>>(map, out);
    print_digest("tiles", out, 6 * BOX * BOX);
}
