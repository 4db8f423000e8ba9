// Pointers to local arrays go between translation units, through indirect calls, to `printf` and to
// CUDA's device runtime.
//
// nvcc: -rdc=true
// with: frames-across-units.part.cu
// without-ptx: checked: any
//
// case: debug
// nvcc: -G

#include "../../harness.cuh"

__device__ int *largest(int *begin, int *end);
__device__ void show(const char *const *words, int count);
__device__ int apply(int (*function)(const int *), int seed);
__device__ cudaError_t open_stream(cudaStream_t *stream);

__device__ int ends(const int *values) { return values[0] * values[3]; }

__global__ void twice(int *out) { out[threadIdx.x] *= 2; }

__global__ void survey(const int *in, int *out) {
    int own[8];
    for (int i = 0; i < 8; i++) own[i] = in[threadIdx.x + i];
    int *best = largest(own, own + 8);
    out[threadIdx.x] = (best - own) * 1000 + *best + __isLocal(best) + apply(ends, *best);
    __syncthreads();
    if (threadIdx.x != 0) return;

    char one[] = "local", other[] = "words";
    const char *words[] = {one, other + in[0] % 2};
    show(words, 2);
    cudaStream_t stream;
    if (open_stream(&stream) != cudaSuccess) __trap();
    twice<<<1, 32, 0, stream>>>(out);
    cudaStreamDestroy(stream);
}

int main() {
    int *out = device_array<int>(32);
    survey<<<1, 32>>>(device_noise<int>(40), out);
    print_digest("out", out, 32);
}
