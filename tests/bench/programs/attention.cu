// Causal attention with an online softmax: a thread for each query, keys and values tiled in shared memory.
// Planted bug: the values lack their last token.
#include "bench.cuh"

constexpr int DIM = 64, QUERIES = 64, KEYS = 32;

// Tensors are [head][token][DIM], and the number of tokens is a multiple of QUERIES.
__global__ void attention(const float* q, const float* k, const float* v, float* out, int tokens, float scale) {
    __shared__ float keys[KEYS][DIM], values[KEYS][DIM];
    size_t head = size_t(blockIdx.y) * tokens * DIM;
    int token = blockIdx.x * QUERIES + threadIdx.x;
    float query[DIM], sum[DIM] = {}, largest = -INFINITY, total = 0;
#pragma unroll
    for (int d = 0; d < DIM; d++) query[d] = q[head + token * DIM + d] * scale;
    for (int base = 0; base < (blockIdx.x + 1) * QUERIES; base += KEYS) {
        for (int i = threadIdx.x; i < KEYS * DIM; i += blockDim.x) {
            keys[i / DIM][i % DIM] = k[head + base * DIM + i];
            values[i / DIM][i % DIM] = v[head + base * DIM + i];
        }
        __syncthreads();
        for (int j = 0; j < KEYS && base + j <= token; j++) {
            float score = 0;
#pragma unroll
            for (int d = 0; d < DIM; d++) score += query[d] * keys[j][d];
            float next = fmaxf(largest, score), decay = __expf(largest - next), weight = __expf(score - next);
#pragma unroll
            for (int d = 0; d < DIM; d++) sum[d] = sum[d] * decay + weight * values[j][d];
            total = total * decay + weight;
            largest = next;
        }
        __syncthreads();
    }
#pragma unroll
    for (int d = 0; d < DIM; d++) out[head + token * DIM + d] = sum[d] / total;
}

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const int heads = 48, tokens = 1024, size = heads * tokens * DIM;
    Array<float> q(size, Uniform{1}), k(size, Uniform{2}), v(size - run.bug * DIM, Uniform{3}), out(size);
    run.time(out, [&] { attention<<<dim3(tokens / QUERIES, heads), QUERIES>>>(q, k, v, out, tokens, 0.125f); });
}
