// Work that waits for the host, in all of the hardware's queues.

#pragma once

#include "gate.cuh"

inline void hold_by_host_function(cudaStream_t stream, volatile Signal *signal) {
    CHECK(cudaLaunchHostFunc(stream, await_on_host, (void *)signal));
}

// Until the signal that it gives is opened. It launches no kernel, unless `hold_one` does.
inline volatile Signal *hold_all_queues(void hold_one(cudaStream_t, volatile Signal *) = hold_by_host_function) {
    const size_t bytes = 1 << 20;
    cudaStream_t streams[32];
    for (cudaStream_t &stream : streams) stream = new_stream();
    char *results = device_array<char>(bytes), *host;
    CHECK(cudaMallocHost(&host, bytes));
    volatile Signal *signal = new_signal();
    cudaEvent_t opened;
    CHECK(cudaEventCreate(&opened));
    finish();
    hold_one(streams[0], signal);
    CHECK(cudaEventRecord(opened, streams[0]));
    for (cudaStream_t stream : streams) {
        CHECK(cudaStreamWaitEvent(stream, opened));
        CHECK(cudaMemcpyAsync(host, results, bytes, cudaMemcpyDeviceToHost, stream));
    }
    return signal;
}
