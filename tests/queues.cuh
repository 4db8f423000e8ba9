// Work that waits for the host, in all of the hardware's queues. It launches no kernel.

#pragma once

#include "gate.cuh"

// Until the signal that it gives is opened.
inline volatile Signal *hold_all_queues() {
    const size_t bytes = 1 << 20;
    cudaStream_t streams[32];
    for (cudaStream_t &stream : streams) stream = new_stream();
    char *results = device_array<char>(bytes), *host;
    CHECK(cudaMallocHost(&host, bytes));
    volatile Signal *signal = new_signal();
    cudaEvent_t opened;
    CHECK(cudaEventCreate(&opened));
    finish();
    CHECK(cudaLaunchHostFunc(streams[0], await_on_host, (void *)signal));
    CHECK(cudaEventRecord(opened, streams[0]));
    for (cudaStream_t stream : streams) {
        CHECK(cudaStreamWaitEvent(stream, opened));
        CHECK(cudaMemcpyAsync(host, results, bytes, cudaMemcpyDeviceToHost, stream));
    }
    return signal;
}
