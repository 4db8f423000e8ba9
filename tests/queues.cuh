// Work that waits for the host, in all of the hardware's queues. It launches no kernel.

#pragma once

#include <unistd.h>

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
    auto await = [](void *argument) {
        volatile Signal *signal = (Signal *)argument;
        for (int milliseconds = 0; *signal == WAIT; milliseconds++) {
            usleep(1000);
            if (milliseconds == 8000) *signal = GAVE_UP;
        }
    };
    CHECK(cudaLaunchHostFunc(streams[0], await, (void *)signal));
    CHECK(cudaEventRecord(opened, streams[0]));
    for (cudaStream_t stream : streams) {
        CHECK(cudaStreamWaitEvent(stream, opened));
        CHECK(cudaMemcpyAsync(host, results, bytes, cudaMemcpyDeviceToHost, stream));
    }
    return signal;
}
