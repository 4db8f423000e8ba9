// --count live blocks of 256 bytes: the time and memory to make them, and a kernel that touches each.
#include "bench.cuh"
#include "host_clock.cuh"

__global__ void touch(int* const* blocks, int count) {
    int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index < count) blocks[index][index % 64] += index;
}

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const int count = run.count;
    std::vector<int*> blocks(count);
    Array<int*> table(count);
    touch<<<1, 1>>>(table, 0);
    run.alone([&] {
        const double start = used_bytes();
        figure("make_us", microseconds_each(1, count, [&](int i) { CHECK(cudaMalloc(&blocks[i], 256)); }));
        CHECK(cudaMemcpy(table, blocks.data(), count * sizeof(int*), cudaMemcpyHostToDevice));
        auto pass = [&](int) {
            for (int i = 0; i < 10; i++) touch<<<bench::blocks(count, 256), 256>>>(table, count);
            finish();
        };
        figure("touch_us", microseconds_each(11, 1, pass) / 10);
        figure("blocks_mib", (used_bytes() - start) / (1 << 20));
    });
}
