// Five-point Jacobi steps on a 2D grid with fixed edges.
// Planted bug: the height is one row too many.
#include "bench.cuh"

__global__ void jacobi(const float* in, float* out, int width, int height) {
    int x = blockIdx.x * blockDim.x + threadIdx.x;
    int y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x < 1 || x >= width - 1 || y < 1 || y >= height - 1) return;
    int i = y * width + x;
    out[i] = 0.2f * (in[i] + in[i - 1] + in[i + 1] + in[i - width] + in[i + width]);
}

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const int width = 8192, height = 6000;
    Array<float> even(width * height), odd(width * height, Uniform{1});
    const int rows = height + run.bug;
    const dim3 block(32, 8), grid(blocks(width, 32), blocks(rows, 8));
    run.time(even, [&] { even.fill(Uniform{1}); }, [&] {
        jacobi<<<grid, block>>>(even, odd, width, rows);
        jacobi<<<grid, block>>>(odd, even, width, rows);
    });
}
