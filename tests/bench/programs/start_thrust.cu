// Start-up of a program that sorts and sums with Thrust.
#include <thrust/execution_policy.h>
#include <thrust/reduce.h>
#include <thrust/sort.h>

#include "bench.cuh"

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const int count = 1'000'000;
    Array<uint32_t> keys(count);
    run.time(keys, [&] { keys.fill(Between{0, UINT32_MAX, 1}); }, [&] {
        thrust::sort(thrust::device, keys.data(), keys.data() + count);
        keys.set(0, thrust::reduce(thrust::device, keys.data(), keys.data() + count));
    });
}
