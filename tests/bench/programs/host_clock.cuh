// What host calls cost: wall-clock time, and GPU memory.
#pragma once

#include <chrono>

#include "bench.cuh"

namespace bench {

// Microseconds a call, as the median over batches of the mean within each. The GPU drains between batches.
template <class Call>
double microseconds_each(int batches, int calls, Call call) {
    std::vector<double> means;
    for (int batch = 0; batch < batches; batch++) {
        auto start = std::chrono::steady_clock::now();
        for (int i = 0; i < calls; i++) call(batch * calls + i);
        means.push_back(std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / calls);
        finish();
    }
    return median(means);
}

// For the whole device, so nothing else may run on it.
inline double used_bytes() {
    size_t free, total;
    finish();
    CHECK(cudaMemGetInfo(&free, &total));
    return total - free;
}

}  // namespace bench
