// Scales a batch of separate buffers, which it reaches through a table of pointers, one element a thread.
// Planted bug: one buffer is an element short.
#include <deque>

#include "bench.cuh"

__global__ void scale_rows(const float* const* rows, int length, float* out) {
    int column = blockIdx.x * blockDim.x + threadIdx.x;
    out[size_t(blockIdx.y) * length + column] = 0.5f * rows[blockIdx.y][column];
}

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const int count = 64, length = 1 << 20;
    std::deque<Array<float>> buffers;
    Array<const float*> rows(count);
    for (int i = 0; i < count; i++) rows.set(i, buffers.emplace_back(length - (run.bug && i == 7), Uniform{1}));
    Array<float> out(size_t(count) * length);
    run.time(out, [&] { scale_rows<<<dim3(length / 256, count), 256>>>(rows, length, out); });
}
