// One k-means step: label each point, then add it to its cluster in fixed point.
// Planted bug: the sums lack the last cluster.
#include "bench.cuh"

__global__ void assign(const float* points, int count, const float* centres, int clusters, int features, int* labels) {
    int point = blockIdx.x * blockDim.x + threadIdx.x;
    if (point >= count) return;
    float best = INFINITY;
    int label = 0;
    for (int cluster = 0; cluster < clusters; cluster++) {
        float distance = 0;
        for (int f = 0; f < features; f++) {
            float difference = points[f * count + point] - centres[cluster * features + f];
            distance += difference * difference;
        }
        if (distance < best) {
            best = distance;
            label = cluster;
        }
    }
    labels[point] = label;
}

__global__ void accumulate(const float* points, int count, const int* labels, int features, int* sums) {
    int point = blockIdx.x * blockDim.x + threadIdx.x;
    if (point >= count) return;
    int* sum = sums + labels[point] * features;
    for (int f = 0; f < features; f++) atomicAdd(&sum[f], __float2int_rn(points[f * count + point] * 1024));
}

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const int count = 400'000, clusters = 64, features = 20;
    Array<float> points(features * count, Uniform{1}), centres(clusters * features, Uniform{2});
    Array<int> labels(count), sums((clusters - run.bug) * features);
    run.time(sums, [&] { sums.set_bytes(0); }, [&] {
        assign<<<blocks(count, 256), 256>>>(points, count, centres, clusters, features, labels);
        accumulate<<<blocks(count, 256), 256>>>(points, count, labels, features, sums);
    });
}
