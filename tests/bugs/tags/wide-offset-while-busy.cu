// A 64-bit index leaves a stream-ordered buffer far behind, for bytes that earlier ones had, whose
// kernels are still queued.
//
// each: alone among-others from-the-middle
// finding: out-of-bounds write of 1 byte
// at: bug
// says: after a 3000000-byte allocation
//
// case: from-an-array
// args: array
// nvcc: -gencode arch=compute_90,code=sm_90
// finding: out-of-bounds write of 1 byte
// says: after a 3000000-byte allocation

#include "tagged.cuh"

__global__ void mark(char *buffer, const long *index) {
    buffer[*index] = 1; // <- bug
}

struct Buffers {
    char *all[8];
};

__global__ void mark_chosen(const __grid_constant__ Buffers buffers, const long *index) {
    buffers.all[blockIdx.x][*index] = 1;
}

void run(bool bug) {
    const long size = 3'000'000, skipped = strstr(first_argument, "middle") ? 4096 : 0;
    long wanted[] = {0, size - 1 - skipped + bug * 9000}, *indexes = device_copy(wanted, 2);
    char *buffer;
    for (int i = 0; i < 400 && strstr(first_argument, "others"); i++) CHECK(cudaMallocAsync(&buffer, size, 0));
    // The first round loads the kernel's checks, which waits for the GPU.
    for (int round : {0, 1}) {
        buffer = busy_buffer(size);
        if (strstr(first_argument, "array")) mark_chosen<<<1, 1>>>({buffer}, indexes + round);
        else mark<<<1, 1>>>(buffer + skipped, indexes + round);
        CHECK(cudaFreeAsync(buffer, 0));
    }
}
