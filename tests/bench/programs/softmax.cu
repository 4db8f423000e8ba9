// Softmax over the logits of a language model, one block a row.
// Planted bug: rows are read with the padded stride, but the logits are not padded.
#include "bench.cuh"
#include "reduce.cuh"

__global__ void softmax(const float* logits, int stride, float* probabilities, int vocabulary) {
    const float* in = logits + size_t(blockIdx.x) * stride;
    float* out = probabilities + size_t(blockIdx.x) * vocabulary;
    float largest = -INFINITY;
    for (int i = threadIdx.x; i < vocabulary; i += blockDim.x) largest = fmaxf(largest, in[i]);
    largest = block_reduce(largest, Max{}, -INFINITY);
    float total = 0;
    for (int i = threadIdx.x; i < vocabulary; i += blockDim.x) total += expf(in[i] - largest);
    total = block_reduce(total, Sum{}, 0);
    for (int i = threadIdx.x; i < vocabulary; i += blockDim.x) out[i] = expf(in[i] - largest) / total;
}

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const int rows = 1024, vocabulary = 50257, padded = 50304;
    Array<float> logits(rows * (run.bug ? vocabulary : padded), Uniform{1}), probabilities(rows * vocabulary);
    run.time(probabilities, [&] { softmax<<<rows, 512>>>(logits, padded, probabilities, vocabulary); });
}
