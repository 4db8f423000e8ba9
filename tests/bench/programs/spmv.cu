// Sparse matrix times vector in CSR form, one row a thread.
// Planted bug: one column index is one past the vector.
#include "bench.cuh"

__global__ void spmv(int rows, const int* starts, const int* columns, const float* values, const float* x, float* y) {
    int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= rows) return;
    float sum = 0;
    for (int j = starts[row]; j < starts[row + 1]; j++) sum += values[j] * x[columns[j]];
    y[row] = sum;
}

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const int rows = 2'000'000;
    Array<int> starts(rows + 1, RowStarts{16, 1});
    const int entries = starts.get(rows);
    Array<int> columns(entries, Between{0, rows, 2});
    Array<float> values(entries, Uniform{3}), x(rows, Uniform{4}), y(rows);
    if (run.bug) columns.set(entries / 2, rows);
    run.time(y, [&] { spmv<<<blocks(rows, 256), 256>>>(rows, starts, columns, values, x, y); });
}
