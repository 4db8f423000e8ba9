// CUB's radix sort, scan and reduction, on sizes that leave partial tiles.

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_reduce.cuh>
#include <cub/device/device_scan.cuh>

#include "../../harness.cuh"

// CUB asks for the size of its scratch buffer first, and then runs in one of exactly that size.
template <class Algorithm> void with_scratch(Algorithm algorithm) {
    size_t size = 0;
    CHECK(algorithm(nullptr, size));
    CHECK(algorithm(device_array<char>(size), size));
}

int main() {
    for (int count : {77, 200'003}) {
        int *keys = device_noise<int>(count, 1e4);
        int *sorted = device_array<int>(count), *sums = device_array<int>(count);
        float *reals = device_noise<float>(count), *total = device_array<float>(1);
        with_scratch([&](void *scratch, size_t &size) {
            return cub::DeviceRadixSort::SortKeys(scratch, size, keys, sorted, count);
        });
        with_scratch([&](void *scratch, size_t &size) {
            return cub::DeviceScan::ExclusiveSum(scratch, size, sorted, sums, count);
        });
        with_scratch([&](void *scratch, size_t &size) {
            return cub::DeviceReduce::Sum(scratch, size, reals, total, count);
        });
        print_digest("sums", sums, count);
        print_digest("total", total, 1);
    }
}
