// One decoding step over a paged key-value cache, one block for each sequence and head.
// Planted bug: a page table names a page past the end of the cache.
#include <cuda_fp16.h>

#include "bench.cuh"
#include "reduce.cuh"

constexpr int DIM = 128, PAGE = 16;

// Keys and values are [page][head][PAGE][DIM].
struct Cache {
    const half* keys;
    const half* values;
    const int* page_tables;
    const int* lengths;
    int pages_per_sequence;
};

__global__ void paged_attention(const float* queries, Cache cache, float* out, float scale) {
    extern __shared__ float scores[];
    __shared__ float query[DIM];
    int head = blockIdx.x, heads = gridDim.x, sequence = blockIdx.y, t = threadIdx.x;
    int length = cache.lengths[sequence];
    const int* pages = cache.page_tables + sequence * cache.pages_per_sequence;
    auto place = [&](int token) { return ((size_t(pages[token / PAGE]) * heads + head) * PAGE + token % PAGE) * DIM; };
    query[t] = queries[(sequence * heads + head) * DIM + t];
    __syncthreads();

    float largest = -INFINITY;
    for (int token = t / 32; token < length; token += DIM / 32) {
        const half* key = cache.keys + place(token);
        float score = 0;
        for (int d = t % 32; d < DIM; d += 32) score += query[d] * __half2float(key[d]);
        score = warp_reduce(score, Sum{}) * scale;
        if (t % 32 == 0) scores[token] = score;
        largest = fmaxf(largest, score);
    }
    largest = block_reduce(largest, Max{}, -INFINITY);

    float total = 0;
    for (int token = t; token < length; token += DIM) total += scores[token] = __expf(scores[token] - largest);
    total = block_reduce(total, Sum{}, 0);

    float sum = 0;
    for (int token = 0; token < length; token++) sum += scores[token] * __half2float(cache.values[place(token) + t]);
    out[(sequence * heads + head) * DIM + t] = sum / total;
}

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const int sequences = 64, heads = 16, longest = 768, per_sequence = longest / PAGE, pages = 2048;
    Array<half> keys(pages * heads * PAGE * DIM, Uniform{1}), values(pages * heads * PAGE * DIM, Uniform{2});
    Array<int> tables(sequences * per_sequence, Between{0, pages, 3}), lengths(sequences, Between{256, longest + 1, 4});
    Array<float> queries(sequences * heads * DIM, Uniform{5}), out(sequences * heads * DIM);
    if (run.bug) tables.set(3, pages);
    const Cache cache{keys, values, tables, lengths, per_sequence};
    run.time(out, [&] { paged_attention<<<dim3(heads, sequences), DIM, longest * sizeof(float)>>>(queries, cache, out, 0.088f); });
}
