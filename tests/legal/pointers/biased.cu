// Pointers that lie outside their buffer while each access lies inside: 1-based, and far off.

#include "../../harness.cuh"

__global__ void sum_range(const double *biased, long first, int count, double *out) {
    double sum = 0;
    for (long i = first; i < first + count; i++) sum += biased[i] * 1.1;
    *out = sum;
}

// A matrix in the manner of Fortran: rows and columns count from 1.
__global__ void number_cells(int **rows) {
    int row = blockIdx.x + 1, column = threadIdx.x + 1;
    rows[row][column] = row * 100 + column;
}

int main() {
    double *values = device_noise<double>(512), *out = device_array<double>(1);
    for (long first : {1L, -512L, 600L, 100'000L, 1L << 30, -(1L << 36)}) {
        sum_range<<<1, 1>>>(values - first, first, 512, out);
        printf("%a\n", read_back(out));
    }
    int *rows[3];
    for (int *&row : rows) row = device_array<int>(1024) - 1;
    number_cells<<<3, 1024>>>(device_copy(rows, 3) - 1);
    for (int *row : rows) print_digest("row", row + 1, 1024);
}
