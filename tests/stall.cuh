// A kernel that keeps the later work of its stream queued.

#pragma once

__global__ void stall(int milliseconds) {
    for (int i = 0; i < milliseconds; i++) __nanosleep(1'000'000);
}
