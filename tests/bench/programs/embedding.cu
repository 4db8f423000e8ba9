// Embedding look-up and RMS norm with 16-byte accesses, one block a token.
// Planted bug: a padding token, -1, is looked up.
#include "bench.cuh"
#include "reduce.cuh"

__global__ void embed_and_norm(const int* tokens, const float* table, const float* gain, float* out, int width) {
    auto row = reinterpret_cast<const float4*>(table + ptrdiff_t(tokens[blockIdx.x]) * width);
    auto result = reinterpret_cast<float4*>(out + size_t(blockIdx.x) * width);
    float squares = 0;
    for (int i = threadIdx.x; i < width / 4; i += blockDim.x) {
        float4 x = row[i];
        squares += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
    }
    float scale = rsqrtf(block_reduce(squares, Sum{}, 0) / width + 1e-5f);
    for (int i = threadIdx.x; i < width / 4; i += blockDim.x) {
        float4 x = row[i], g = reinterpret_cast<const float4*>(gain)[i];
        result[i] = {x.x * scale * g.x, x.y * scale * g.y, x.z * scale * g.z, x.w * scale * g.w};
    }
}

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const int count = 32768, vocabulary = 32000, width = 2048;
    Array<int> tokens(count, Between{0, vocabulary, 1});
    Array<float> table(vocabulary * width, Uniform{2}), gain(width, Uniform{3}), out(count * width);
    if (run.bug) tokens.set(count - 1, -1);
    run.time(out, [&] { embed_and_norm<<<count, 256>>>(tokens, table, gain, out, width); });
}
