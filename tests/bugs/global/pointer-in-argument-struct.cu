// A view that is passed by value claims more elements than its buffer has.
//
// finding: out-of-bounds write of 2 bytes in global memory
// at: bug
// says: 0 bytes after a 200-byte allocation

#include "../bug.cuh"

struct View {
    int length;
    short *data;
};

__global__ void clear(char tag, View view) {
    if (threadIdx.x < view.length) view.data[threadIdx.x] = tag; // <- bug
}

void run(bool bug) { clear<<<1, 128>>>(1, {bug ? 101 : 100, device_array<short>(100)}); }
