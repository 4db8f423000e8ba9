// `__constant__` variables that the host, a kernel and a graph change, read by index, as a whole and through a pointer.
//
// without-ptx: checked: some
//
// case: linked
// nvcc: -rdc=true
// without-ptx: checked: some

#include "../../harness.cuh"

struct Shape {
    float4 scale;
    short offsets[3];
    double bias;
};

static __constant__ Shape SHAPE = {{1, 2, 3, 4}, {5, 6, 7}, 0.5};
__constant__ int EVEN[64], ODD[64];
__constant__ unsigned char FULL[60'000];

__device__ __noinline__ int at(const int *table, int index) { return table[index]; }

__global__ void apply(float *values, const int *order, int parity) {
    int i = order[threadIdx.x];
    Shape shape = SHAPE;
    values[i] = values[i] * shape.scale.y + shape.scale.w + SHAPE.offsets[i % 3] + shape.bias;
    values[i] += (parity ? ODD : EVEN)[i] + at(ODD, 63 - i) + FULL[i * 900];
}

// Addresses in the constant bank have 32 bits, so this index wraps around to the element before.
__global__ void step_back(float *values, const int *order, unsigned zero) {
    const int *row = ODD + 1 + order[threadIdx.x] / 2;
    values[order[threadIdx.x]] += row[zero - 1];
}

__global__ void count(int *table, int step) { table[threadIdx.x] = threadIdx.x * step % 64; }

// It reads constants only through a generic pointer.
__global__ void choose(float *values, const int *order, bool own) {
    const int *volatile table = own ? order : EVEN;
    values[order[threadIdx.x]] += table[threadIdx.x];
}

__global__ void locate(const int **places, const int *order) { places[order[0]] = EVEN; }

int main() {
    float *values = device_noise<float>(64);
    int *order = device_array<int>(64), *even, *odd;
    count<<<1, 64>>>(order, 5);
    CHECK(cudaGetSymbolAddress((void **)&even, EVEN));
    CHECK(cudaGetSymbolAddress((void **)&odd, ODD));
    for (int round = 1; round < 5; round++) {
        unsigned char byte = round;
        CHECK(cudaMemcpyToSymbol(FULL, &byte, 1, 900 * round));
        count<<<1, 64>>>(round % 2 ? odd : even, round);
        apply<<<1, 64>>>(values, order, round % 2);
    }
    finish();
    replay(instantiate(capture([&](cudaStream_t stream) {
        CHECK(cudaMemcpyAsync(even, order, 64 * sizeof(int), cudaMemcpyDeviceToDevice, stream));
        apply<<<1, 64, 0, stream>>>(values, order, 0);
    })));
    step_back<<<1, 64>>>(values, order, 0);
    choose<<<1, 64>>>(values, order, false);
    print_digest("values", values, 64);
    const int **places = device_array<const int *>(1);
    locate<<<1, 1>>>(places, order);
    printf("%d\n", read_back(places) == even);
}
