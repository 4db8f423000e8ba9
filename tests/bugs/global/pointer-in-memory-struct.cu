// A queue in device memory is pushed to when it is full.
//
// finding: out-of-bounds write of 4 bytes in global memory
// at: bug
// says: 0 bytes after an 80-byte allocation

#include "../bug.cuh"

struct Queue {
    int length;
    int *items;
};

__global__ void push(Queue *queue) {
    int slot = atomicAdd(&queue->length, 1);
    queue->items[slot] = threadIdx.x; // <- bug
}

void run(bool bug) {
    Queue queue = {0, device_array<int>(20)};
    push<<<1, bug ? 21 : 20>>>(device_copy(&queue, 1));
}
