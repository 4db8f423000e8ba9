// A store leaves a stream-ordered buffer for bytes that earlier ones had, whose kernels are still queued.
//
// each: near wide far far-among-others far-from-the-middle chosen-among-others passed passed-among-others
// finding: out-of-bounds write of 1 byte
// at: bug
// says: after a 3000000-byte allocation

#include "tagged.cuh"

template <class Index> __device__ __forceinline__ void set(char *buffer, Index index) {
    buffer[index] = 1; // <- bug
}

template <class Index> __global__ void mark(char *buffer, Index index) { set(buffer, index); }

__global__ void mark_either(char *first, char *second, const int *choice) { set(choice[0] ? second : first, choice[1]); }

__device__ __noinline__ void set_apart(char *buffer, int index) { set(buffer, index); }

__global__ void mark_apart(char *buffer, int index) { set_apart(buffer, index); }

void run(bool bug) {
    const int size = 3'000'000, last = size - 1;
    char *warm = device_array<char>(1);
    mark<<<1, 1>>>(warm, 0);
    mark<<<1, 1>>>(warm, 0L);
    int wanted[] = {0, last + bug * 9000}, *choice = device_copy(wanted, 2);
    // Live ones with every tag make the host doubt even a pointer to the very start.
    for (int i = 0; i < 400 && strstr(first_argument, "among-others"); i++) CHECK(cudaMallocAsync(&warm, size, 0));
    char *buffer = busy_buffer(size);
    if (strcmp(first_argument, "near") == 0) mark<<<1, 1>>>(buffer + 8, last - 8 + bug);
    if (strcmp(first_argument, "wide") == 0) mark<<<1, 1>>>(buffer, long(last + bug));
    if (strstr(first_argument, "chosen")) mark_either<<<1, 1>>>(buffer, warm, choice);
    if (strstr(first_argument, "passed")) mark_apart<<<1, 1>>>(buffer, last + bug);
    int skipped = strstr(first_argument, "middle") ? 4096 : 0;
    if (strstr(first_argument, "far")) mark<<<1, 1>>>(buffer + skipped, last - skipped + bug * 9000);
}
