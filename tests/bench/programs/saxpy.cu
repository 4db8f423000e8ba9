// y = a x + y, one element a thread.
// Planted bug: the length is one too many.
#include "bench.cuh"

__global__ void saxpy(int n, float a, const float* x, float* y) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = a * x[i] + y[i];
}

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const int n = 50'000'000;
    Array<float> x(n, Uniform{1}), y(n);
    run.time(y, [&] { y.fill(Uniform{2}); }, [&] { saxpy<<<blocks(n, 256), 256>>>(n + run.bug, 2.5f, x, y); });
}
