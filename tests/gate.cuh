// Work that holds a stream until the host lets it go, or for eight seconds.

#pragma once

#include <unistd.h>

#include "harness.cuh"

enum Signal { WAIT, GO, GAVE_UP };

__device__ inline void await_signal(volatile Signal *signal) {
    for (int milliseconds = 0; *signal == WAIT; milliseconds++) {
        __nanosleep(1'000'000);
        if (milliseconds == 8000) *signal = GAVE_UP;
    }
}

static __global__ void hold(volatile Signal *signal) { await_signal(signal); }

inline void await_on_host(void *signal) {
    for (int milliseconds = 0; *(volatile Signal *)signal == WAIT; milliseconds++) {
        usleep(1000);
        if (milliseconds == 8000) *(Signal *)signal = GAVE_UP;
    }
}

inline volatile Signal *new_signal() {
    Signal *signal;
    CHECK(cudaMallocHost(&signal, sizeof *signal));
    *signal = WAIT;
    return signal;
}

// Fails if some call since has waited for the GPU.
inline void open_gate(volatile Signal *signal) {
    REQUIRE(*signal == WAIT);
    *signal = GO;
}
