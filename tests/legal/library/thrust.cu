// Thrust's algorithms, with their temporary buffers and fancy iterators.
//
// extra-seconds: 30

#include <thrust/copy.h>
#include <thrust/device_vector.h>
#include <thrust/iterator/reverse_iterator.h>
#include <thrust/reduce.h>
#include <thrust/sort.h>

#include "../../harness.cuh"

struct IsOdd {
    __device__ bool operator()(int value) const { return value & 1; }
};

struct ByLastDigit {
    __device__ bool operator()(int a, int b) const { return a % 10 < b % 10; }
};

int main() {
    for (int count : {1, 1003, 100'003}) {
        thrust::device_ptr<int> noise(device_noise<int>(count, 1e4));
        thrust::device_vector<int> values(noise, noise + count), odd(count);
        thrust::stable_sort(values.begin(), values.end(), ByLastDigit());
        auto end = thrust::copy_if(values.rbegin(), values.rend(), odd.begin(), IsOdd());
        printf("%d\n", thrust::reduce(odd.begin(), end));
        print_digest("odd", odd.data().get(), count);
    }
}
