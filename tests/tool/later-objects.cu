// A kernel goes through a loaded pointer to a buffer that is made after its launch. That is a stray
// access, unless the kernel is held back until the program has told it of the buffer.
//
// args: stray
// says: an access was let through
//
// case: held
// args: held
// flags: --stats
// says: may have used an object that was made after its launch
// never: WARNING

#include "../bugs/tags/tagged.cuh"
#include "../gate.cuh"

__global__ void set_first(char *const *slot) { **slot = 1; }

void run(bool) {
    char **slot;
    CHECK(cudaMallocHost(&slot, sizeof *slot));
    *slot = late_buffer(256);
    volatile Signal *signal = new_signal();
    // The first round loads the kernels.
    for (int round : {0, 1}) {
        CHECK(cudaDeviceSynchronize());
        *signal = round == 0 ? GO : WAIT;
        if (strcmp(first_argument, "held") == 0) hold<<<1, 1>>>(signal);
        else hold_up<<<1, 1>>>(round * 2000);
        set_first<<<1, 1>>>(slot);
    }
    CHECK(cudaMalloc(slot, 256));
    open_gate(signal);
    CHECK(cudaDeviceSynchronize());
}
