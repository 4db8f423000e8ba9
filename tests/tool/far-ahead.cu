// A kernel's access leaves its buffer, for bytes that earlier ones had while those are still in use.
// A warning says so, and only then.
//
// args: offset-beyond
// says: an access was let through
//
// case: pointer
// args: pointer-beyond
// says: an access was let through
//
// case: offset-within
// args: offset-within
// never: WARNING
//
// case: pointer-within
// args: pointer-within
// never: WARNING
//
// case: many
// args: pointer-many
// never: WARNING

#include "../bugs/tags/tagged.cuh"
#include "../gate.cuh"

__global__ void by_offset(short *buffer, const long *index) { buffer[*index] = 1; }

__global__ void by_pointer(short *const *buffer, const long *index) { (*buffer)[*index] = 1; }

void run(bool) {
    const long size = 3'000'000;
    long wanted[] = {0, strstr(first_argument, "beyond") ? size / 2 + 500 : size / 2 - 1};
    long *indexes = device_copy(wanted, 2);
    short **slot = device_array<short *>(1);
    volatile Signal *signal = new_signal();
    // The first round loads the kernel's checks.
    for (int round : {0, 1}) {
        if (round == 1) hold<<<1, 1>>>(signal);
        // Their entries take several of the buffers that snapshots wait in.
        void *block;
        for (int i = 0; round == 1 && strstr(first_argument, "many") && i < 150'000; i++)
            CHECK(cudaMallocAsync(&block, 256, 0));
        short *buffer = (short *)busy_buffer(size);
        CHECK(cudaMemcpyAsync(slot, &buffer, sizeof buffer, cudaMemcpyHostToDevice, 0));
        if (strstr(first_argument, "pointer")) by_pointer<<<1, 1>>>(slot, indexes + round);
        else by_offset<<<1, 1>>>(buffer, indexes + round);
        CHECK(cudaFreeAsync(buffer, 0));
    }
    open_gate(signal);
}
