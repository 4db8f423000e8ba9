// Where the tables cannot tell the objects of queued launches apart, a warning says so. The kernel's
// access leaves its buffer, for bytes that earlier ones had.
//
// args: offset
// says: an access that left its object was let through
//
// case: pointer
// args: pointer
// says: may take a freed object's bytes for a live one's
//
// case: within
// args: within
// never: WARNING

#include "../bugs/tags/tagged.cuh"
#include "../gate.cuh"

__global__ void by_offset(short *buffer, const long *index) { buffer[*index] = 1; }

__global__ void by_pointer(short *const *buffer, const long *index) { (*buffer)[*index] = 1; }

void run(bool) {
    const long size = 3'000'000;
    long wanted[] = {0, strcmp(first_argument, "within") == 0 ? size / 2 - 1 : size / 2 + 500};
    long *indexes = device_copy(wanted, 2);
    short **slot = device_array<short *>(1);
    volatile Signal *signal = new_signal();
    // The first round loads the kernel's checks.
    for (int round : {0, 1}) {
        if (round == 1) hold<<<1, 1>>>(signal);
        short *buffer = (short *)busy_buffer(size);
        CHECK(cudaMemcpyAsync(slot, &buffer, sizeof buffer, cudaMemcpyHostToDevice, 0));
        if (strcmp(first_argument, "pointer") == 0) by_pointer<<<1, 1>>>(slot, indexes + round);
        else by_offset<<<1, 1>>>(buffer, indexes + round);
        CHECK(cudaFreeAsync(buffer, 0));
    }
    open_gate(signal);
}
