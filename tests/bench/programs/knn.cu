// The k nearest neighbours by brute force; each thread keeps its best in sorted local arrays.
// Planted bug: k is one more than the local arrays hold.
#include "bench.cuh"

constexpr int MAX_K = 16;

__global__ void nearest(const float2* queries, int query_count, const float2* points, int point_count, int k, int* out) {
    int q = blockIdx.x * blockDim.x + threadIdx.x;
    if (q >= query_count) return;
    float distances[MAX_K];
    int ids[MAX_K];
    for (int i = 0; i < k; i++) distances[i] = INFINITY;
    float2 query = queries[q];
    for (int p = 0; p < point_count; p++) {
        float dx = points[p].x - query.x, dy = points[p].y - query.y;
        float distance = dx * dx + dy * dy;
        if (distance >= distances[k - 1]) continue;
        int slot = k - 1;
        for (; slot > 0 && distances[slot - 1] > distance; slot--) {
            distances[slot] = distances[slot - 1];
            ids[slot] = ids[slot - 1];
        }
        distances[slot] = distance;
        ids[slot] = p;
    }
    for (int i = 0; i < k; i++) out[q * k + i] = ids[i];
}

struct Points {
    uint32_t seed;
    __device__ float2 operator()(size_t i) const { return {bench::Uniform{seed}(2 * i), bench::Uniform{seed}(2 * i + 1)}; }
};

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const int query_count = 100'000, point_count = 1000, k = run.bug ? MAX_K + 1 : 12;
    Array<float2> queries(query_count, Points{1}), points(point_count, Points{2});
    Array<int> out(query_count * k);
    run.time(out, [&] { nearest<<<blocks(query_count, 128), 128>>>(queries, query_count, points, point_count, k, out); });
}
