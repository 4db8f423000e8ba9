// All-pairs gravity, with tiles of bodies in dynamic shared memory.
// Planted bug: the launch asks for shared memory for one body too few.
#include "bench.cuh"

// The number of bodies is a multiple of the block size; w holds the mass.
__global__ void accelerate(const float4* bodies, float4* accelerations, int count, float softening) {
    extern __shared__ float4 tile[];
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    float4 self = bodies[i], sum = {0, 0, 0, 0};
    for (int base = 0; base < count; base += blockDim.x) {
        tile[threadIdx.x] = bodies[base + threadIdx.x];
        __syncthreads();
#pragma unroll 8
        for (int j = 0; j < blockDim.x; j++) {
            float4 other = tile[j];
            float dx = other.x - self.x, dy = other.y - self.y, dz = other.z - self.z;
            float inverse = rsqrtf(dx * dx + dy * dy + dz * dz + softening);
            float pull = other.w * inverse * inverse * inverse;
            sum.x += dx * pull;
            sum.y += dy * pull;
            sum.z += dz * pull;
        }
        __syncthreads();
    }
    accelerations[i] = sum;
}

struct Bodies {
    __device__ float4 operator()(size_t i) const {
        using bench::Uniform;
        return {Uniform{1}(i), Uniform{2}(i), Uniform{3}(i), Uniform{4}(i) + 2};
    }
};

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const int count = 32768, block = 256;
    Array<float4> bodies(count, Bodies{}), accelerations(count);
    const size_t shared = (block - run.bug) * sizeof(float4);
    run.time(accelerations, [&] { accelerate<<<count / block, block, shared>>>(bodies, accelerations, count, 1e-4f); });
}
