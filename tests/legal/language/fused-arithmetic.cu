// Sums of products with accesses between the two steps: rounding shows any change in what is fused.
//
// case: unfused
// nvcc: -fmad=false

#include "../../harness.cuh"

template <class T>
__global__ void mix(const T *a, const T *b, const int *order, T *side, T *out, int count) {
    int i = thread_index();
    T product = a[i] * b[i];
    side[i] = a[order[i]];
    T difference = product - b[order[i]] * side[i];
    T shared_product = difference * a[order[order[i]]];
    side[i] += shared_product;
    T sum = shared_product + b[i];
    for (int k = 0; k < count; k++) {
        T term = a[k] * b[order[k]];
        if (order[k] & 1) side[i] = sum;
        sum = sum * T(0.3) - term;
    }
    out[i] = sum + sin(difference * 1000) + sqrt(a[i]) / b[i];
}

// Without a rounding mode in the PTX, it is ptxas that decides to fuse these.
__global__ void split_by_store(const float *a, const int *order, float *side, float *out) {
    int i = thread_index();
    float product, sum;
    asm volatile("mul.f32 %0, %1, %1;" : "=f"(product) : "f"(a[i]) : "memory");
    side[i] = a[order[i]];
    asm volatile("sub.f32 %0, %1, %2;" : "=f"(sum) : "f"(product), "f"(a[order[i] / 2]) : "memory");
    out[i] = sum;
}

constexpr int COUNT = 1024;

template <class T> void run_mix(const int *order) {
    T *a = device_noise<T>(COUNT), *b = device_noise<T>(COUNT);
    T *side = device_array<T>(COUNT), *out = device_array<T>(COUNT);
    for (int rounds : {0, 37}) {
        mix<<<COUNT / 128, 128>>>(a, b, order, side, out, rounds);
        print_digest("side", side, COUNT);
        print_digest("out", out, COUNT);
    }
}

int main() {
    int *order = device_noise<int>(COUNT, COUNT);
    run_mix<float>(order);
    run_mix<double>(order);
    float *a = device_noise<float>(COUNT), *out = device_array<float>(COUNT);
    split_by_store<<<COUNT / 128, 128>>>(a, order, device_array<float>(COUNT), out);
    print_digest("split", out, COUNT);
}
