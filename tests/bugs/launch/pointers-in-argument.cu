// A kernel takes one of many pointers in its argument, as PyTorch's foreach and cat do, and that
// buffer is too short.
//
// each: by-block by-table by-thread many
// finding: out-of-bounds write of 4 bytes in global memory
// at: bug
// says: 0 bytes after a 124-byte allocation

#include "../bug.cuh"

template <int COUNT> struct Buffers {
    int *starts[COUNT];
    unsigned char order[32];
};
enum Way { BY_BLOCK, BY_TABLE, BY_THREAD };

template <Way WAY, int COUNT> __global__ void number(Buffers<COUNT> buffers) {
    unsigned which = WAY == BY_BLOCK ? blockIdx.x : WAY == BY_TABLE ? buffers.order[blockIdx.x] : threadIdx.x;
    buffers.starts[which][WAY == BY_THREAD ? blockIdx.x : threadIdx.x] = which; // <- bug
}

template <Way WAY, int COUNT> void launch(bool bug) {
    Buffers<COUNT> buffers = {};
    for (int i = 0; i < 32; i++) {
        CHECK(cudaMalloc(&buffers.starts[i], (bug && i == 5 ? 31 : 32) * sizeof(int)));
        buffers.order[i] = 31 - i;
    }
    number<WAY><<<32, 32>>>(buffers);
}

const struct {
    const char *name;
    void (*launch)(bool);
} WAYS[] = {
    {"by-block", launch<BY_BLOCK, 32>},
    {"by-table", launch<BY_TABLE, 32>},
    {"by-thread", launch<BY_THREAD, 32>},
    {"many", launch<BY_TABLE, 400>},
};

void run(bool bug) { chosen(WAYS).launch(bug); }
