// y = transpose(A) (A x) in double precision: a warp for each row, then a thread for each column.
// Planted bug: the intermediate vector has as many elements as x, not as A has rows.
#include "bench.cuh"

__global__ void times_matrix(int rows, int cols, const double* a, const double* x, double* tmp) {
    int row = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
    if (row >= rows) return;
    double sum = 0;
    for (int col = lane; col < cols; col += 32) sum += a[size_t(row) * cols + col] * x[col];
    for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_down_sync(0xffffffff, sum, distance);
    if (lane == 0) tmp[row] = sum;
}

__global__ void times_transpose(int rows, int cols, const double* a, const double* tmp, double* y) {
    int col = blockIdx.x * blockDim.x + threadIdx.x;
    if (col >= cols) return;
    y[col] = 0;
    for (int row = 0; row < rows; row++) y[col] += a[size_t(row) * cols + col] * tmp[row];
}

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const int rows = 4100, cols = 4096;
    Array<double> a(rows * cols, Uniform{1}), x(cols, Uniform{2}), tmp(run.bug ? cols : rows), y(cols);
    run.time(y, [&] {
        times_matrix<<<blocks(rows, 8), 256>>>(rows, cols, a, x, tmp);
        times_transpose<<<blocks(cols, 64), 64>>>(rows, cols, a, tmp, y);
    });
}
