// A cooperative grid of the greatest size that the occupancy calculator allows.

#include <cooperative_groups.h>

#include "../../harness.cuh"

__global__ void diffuse(float *from, float *to, const int *order, int count) {
    auto grid = cooperative_groups::this_grid();
    for (int round = 0; round < 4; round++) {
        for (int i = grid.thread_rank(); i < count; i += grid.size()) {
            to[i] = from[order[i]] * 0.3f + from[i];
        }
        grid.sync();
        float *written = to;
        to = from;
        from = written;
    }
}

int main() {
    int count = 300'007, per_processor, processors;
    float *from = device_noise<float>(count), *to = device_array<float>(count);
    int *order = device_noise<int>(count, count);
    CHECK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_processor, diffuse, 256, 0));
    CHECK(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, 0));
    void *arguments[] = {&from, &to, &order, &count};
    CHECK(cudaLaunchCooperativeKernel(diffuse, per_processor * processors, 256, arguments));
    printf("%d blocks for each processor\n", per_processor);
    print_digest("field", from, count);
}
