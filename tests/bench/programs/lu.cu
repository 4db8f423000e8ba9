// Blocked LU decomposition without pivoting, in shared memory: diagonal, perimeter and interior tiles.
// Planted bug: the matrix lacks its last element.
#include "bench.cuh"

constexpr int TILE = 16;

__global__ void lu_diagonal(float* m, int n, int offset) {
    __shared__ float tile[TILE][TILE];
    int t = threadIdx.x;
    for (int i = 0; i < TILE; i++) tile[i][t] = m[(offset + i) * n + offset + t];
    __syncthreads();
    for (int pivot = 0; pivot < TILE - 1; pivot++) {
        if (t > pivot) {
            tile[t][pivot] /= tile[pivot][pivot];
            for (int j = pivot + 1; j < TILE; j++) tile[t][j] -= tile[t][pivot] * tile[pivot][j];
        }
        __syncthreads();
    }
    for (int i = 1; i < TILE; i++) m[(offset + i) * n + offset + t] = tile[i][t];
}

// Half of the threads solve a tile right of the diagonal one, and half a tile below it.
__global__ void lu_perimeter(float* m, int n, int offset) {
    __shared__ float diagonal[TILE][TILE], right[TILE][TILE], below[TILE][TILE];
    int t = threadIdx.x % TILE, other = offset + (blockIdx.x + 1) * TILE;
    bool is_right = threadIdx.x < TILE;
    for (int i = 0; i < TILE; i++) {
        if (is_right) {
            diagonal[i][t] = m[(offset + i) * n + offset + t];
            right[i][t] = m[(offset + i) * n + other + t];
        } else {
            below[i][t] = m[(other + i) * n + offset + t];
        }
    }
    __syncthreads();
    if (is_right) {
        for (int i = 1; i < TILE; i++)
            for (int j = 0; j < i; j++) right[i][t] -= diagonal[i][j] * right[j][t];
    } else {
        for (int i = 0; i < TILE; i++) {
            for (int j = 0; j < i; j++) below[t][i] -= below[t][j] * diagonal[j][i];
            below[t][i] /= diagonal[i][i];
        }
    }
    __syncthreads();
    for (int i = 0; i < TILE; i++) {
        if (is_right) m[(offset + i) * n + other + t] = right[i][t];
        else m[(other + i) * n + offset + t] = below[i][t];
    }
}

__global__ void lu_interior(float* m, int n, int offset) {
    __shared__ float upper[TILE][TILE], lower[TILE][TILE];
    int tx = threadIdx.x, ty = threadIdx.y;
    int row = offset + (blockIdx.y + 1) * TILE + ty, col = offset + (blockIdx.x + 1) * TILE + tx;
    upper[ty][tx] = m[(offset + ty) * n + col];
    lower[ty][tx] = m[row * n + offset + tx];
    __syncthreads();
    float sum = 0;
    for (int i = 0; i < TILE; i++) sum += lower[ty][i] * upper[i][tx];
    m[row * n + col] -= sum;
}

struct DiagonallyDominant {
    int n;
    __device__ float operator()(size_t i) const { return bench::Uniform{1}(i) + (i / n == i % n ? n : 0); }
};

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const int n = 1536;
    Array<float> m(n * n - run.bug);
    run.time(m, [&] { m.fill(DiagonallyDominant{n}); }, [&] {
        for (int offset = 0; offset < n; offset += TILE) {
            lu_diagonal<<<1, TILE>>>(m, n, offset);
            int rest = (n - offset) / TILE - 1;
            if (rest == 0) break;
            lu_perimeter<<<rest, 2 * TILE>>>(m, n, offset);
            lu_interior<<<dim3(rest, rest), dim3(TILE, TILE)>>>(m, n, offset);
        }
    });
}
