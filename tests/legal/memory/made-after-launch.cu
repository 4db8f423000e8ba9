// A queued kernel is told of memory that the host maps or allocates only after the launch.
//
// nvcc: -lcuda
// each: mapped mapped-and-loaded mapped-beside-a-pool mapped-beside-a-later-pool allocated

#include "../../driver.cuh"
#include "../../gate.cuh"
#include "../../pools.cuh"

// As a scan has, whose blocks wait only for each other.
__global__ void hold_with_shared_memory(volatile Signal *signal, int *sum) {
    __shared__ int parts[2];
    parts[threadIdx.x] = threadIdx.x;
    if (threadIdx.x == 0) await_signal(signal);
    __syncthreads();
    *sum = parts[1 - blockIdx.x];
}

template <class Index> __global__ void mark(char *buffer, const Index *index) { buffer[*index] = 7; }

__global__ void mark_loaded(char *const *buffer, const int *index) { (*buffer)[*index] = 7; }

int main(int, char **argv) {
    const size_t size = 512;
    bool is_mapped = strstr(argv[1], "mapped"), is_loaded = is_mapped && strcmp(argv[1], "mapped") != 0;
    char *first = reserve_granules(4), *others[800];
    int *sum = device_array<int>(1);
    long *index;
    CHECK(cudaMallocHost(&index, sizeof *index));
    if (is_mapped) map_granule(first);
    // Past the first, these lie at fixed distances.
    for (int i = 0; i < 400 && !is_mapped; i++) CHECK(cudaMallocAsync(&first, size, 0));
    char *pool = device_array<char>(1 << 16);
    if (strstr(argv[1], "a-pool")) gpusafe_register(pool + 512, 400);
    char **slot = device_copy(&first, 1), *target = first + GRANULE;
    auto launch = [&] {
        if (is_loaded) mark_loaded<<<1, 1>>>(slot, (int *)index);
        else if (is_mapped) mark<<<1, 1>>>(first, (int *)index);
        else mark<<<1, 1>>>(first, index);
    };
    // The first round loads the kernels' checks.
    volatile Signal *signal = new_signal();
    for (Signal state : {GO, WAIT}) {
        finish();
        *signal = state, *index = 0;
        hold_with_shared_memory<<<2, 2>>>(signal, sum);
        launch();
    }
    if (strstr(argv[1], "later-pool")) gpusafe_register(pool + 512, 400);
    if (is_mapped) map_granule(target);
    cudaStream_t other = new_stream();
    for (int i = 0; i < 800 && !is_mapped; i++) {
        CHECK(cudaMallocAsync(&others[i], size, other));
        if (i == 0 || labs(others[i] - first) < labs(target - first)) target = others[i];
    }
    CHECK(cudaStreamSynchronize(other));
    *index = target - first;
    open_gate(signal);
    REQUIRE(read_back(target) == 7);
}
