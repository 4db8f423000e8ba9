// A pointer into a returned frame is copied from struct to struct, and used by another function.
//
// finding: use-after-return read of 4 bytes in local memory
// at: bug
// without-ptx: missed: the compiler has made the function's frame a part of the kernel's

#include "../bug.cuh"

struct Cursor {
    const int *place;
};

__device__ __noinline__ void open_cursor(Cursor *cursor, const int *lasting) {
    int defaults[4] = {1, 2, 3, 4};
    cursor->place = lasting ? lasting : defaults;
}

__device__ __noinline__ void advance(Cursor *to, const Cursor *from) {
    to->place = from->place + 1;
}

__device__ __noinline__ int peek(const Cursor *cursor, int pick) {
    int scale[4] = {1, 10, 100, pick};
    int value = cursor->place[pick]; // <- bug
    return value * scale[pick];
}

__global__ void browse(const int *lasting, int *out) {
    Cursor first, second;
    open_cursor(&first, lasting);
    advance(&second, &first);
    *out = peek(&second, *out);
}

void run(bool bug) { browse<<<1, 1>>>(bug ? nullptr : device_array<int>(4), device_array<int>(1)); }
