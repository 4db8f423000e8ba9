// A 3 x 3 x 3 convolution with weights in constant memory; each thread walks along z.
// Planted bug: the input pointer is one element early.
#include "bench.cuh"

__constant__ float weights[3][3][3];

__global__ void conv3d(const float* in, float* out, int nx, int ny, int nz) {
    int x = blockIdx.x * blockDim.x + threadIdx.x;
    int y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x == 0 || x >= nx - 1 || y == 0 || y >= ny - 1) return;
    for (int z = 1; z < nz - 1; z++) {
        float sum = 0;
        for (int dz = -1; dz <= 1; dz++)
            for (int dy = -1; dy <= 1; dy++)
                for (int dx = -1; dx <= 1; dx++)
                    sum += weights[dz + 1][dy + 1][dx + 1] * in[((z + dz) * ny + y + dy) * nx + x + dx];
        out[(z * ny + y) * nx + x] = sum;
    }
}

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const int nx = 512, ny = 512, nz = 160;
    float host_weights[27];
    for (int i = 0; i < 27; i++) host_weights[i] = 1.0f / (i + 2);
    CHECK(cudaMemcpyToSymbol(weights, host_weights, sizeof host_weights));
    Array<float> in(nx * ny * nz, Uniform{1}), out(nx * ny * nz);
    out.set_bytes(0);
    run.time(out, [&] { conv3d<<<dim3(blocks(nx, 32), blocks(ny, 8)), dim3(32, 8)>>>(in - run.bug, out, nx, ny, nz); });
}
