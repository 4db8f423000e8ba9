// Radix sort of key-value pairs through CUB.
// Planted bug: the sorted values lack their last element.
#include <cub/device/device_radix_sort.cuh>

#include "bench.cuh"

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const int count = 16'000'000;
    Array<uint32_t> keys(count, Between{0, UINT32_MAX, 1}), values(count, Iota{});
    Array<uint32_t> sorted_keys(count), sorted_values(count - run.bug);
    size_t bytes = 0;
    auto sort = [&](void* workspace) {
        CHECK(cub::DeviceRadixSort::SortPairs(workspace, bytes, keys.data(), sorted_keys.data(), values.data(),
                                              sorted_values.data(), count));
    };
    sort(nullptr);
    Array<char> workspace(bytes);
    run.time(sorted_values, [&] { sort(workspace); });
}
