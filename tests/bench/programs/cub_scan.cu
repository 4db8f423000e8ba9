// Exclusive prefix sum through CUB, turning sizes into offsets.
// Planted bug: the scan takes one more size than there is, to get the total.
#include <cub/device/device_scan.cuh>

#include "bench.cuh"

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const int count = 60'000'000, items = count + run.bug;
    Array<int> sizes(count, Between{0, 32, 1}), offsets(items);
    size_t bytes = 0;
    auto scan = [&](void* workspace) {
        CHECK(cub::DeviceScan::ExclusiveSum(workspace, bytes, sizes.data(), offsets.data(), items));
    };
    scan(nullptr);
    Array<char> workspace(bytes);
    run.time(offsets, [&] { scan(workspace); });
}
