// A store leaves a stream-ordered buffer for bytes that earlier ones had, whose kernels are still queued.
//
// each: near wide far far-among-others far-from-the-middle
// finding: out-of-bounds write of 1 byte
// at: bug
// says: after a 3000000-byte allocation

#include "tagged.cuh"

template <class Index> __global__ void mark(char *buffer, Index index) {
    buffer[index] = 1; // <- bug
}

void run(bool bug) {
    const int size = 3'000'000, last = size - 1;
    char *warm = device_array<char>(1);
    mark<<<1, 1>>>(warm, 0);
    mark<<<1, 1>>>(warm, 0L);
    // Live ones with every tag make the host doubt even a pointer to the very start.
    for (int i = 0; i < 400 && strcmp(first_argument, "far-among-others") == 0; i++) CHECK(cudaMallocAsync(&warm, size, 0));
    char *buffer = busy_buffer(size);
    if (strcmp(first_argument, "near") == 0) mark<<<1, 1>>>(buffer + 8, last - 8 + bug);
    if (strcmp(first_argument, "wide") == 0) mark<<<1, 1>>>(buffer, long(last + bug));
    int skipped = strstr(first_argument, "middle") ? 4096 : 0;
    if (strstr(first_argument, "far")) mark<<<1, 1>>>(buffer + skipped, last - skipped + bug * 9000);
}
