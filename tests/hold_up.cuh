// Keeps a stream busy, so that the host gets ahead of the GPU.

#pragma once

static __global__ void hold_up(int milliseconds) {
    for (int i = 0; i < milliseconds; i++) __nanosleep(1'000'000);
}
