// A kernel overruns the memory of a graph's allocation node, through a pointer that it loads.
//
// missed: such memory has bounds only as a launch argument

#include "../allocators.cuh"

__global__ void mark_through(char **slot, int index) { (*slot)[index] = 1; }

void run(bool bug) {
    void *buffer;
    CHECK(allocate_in_graph(&buffer, 1000));
    mark_through<<<1, 1>>>((char **)device_copy(&buffer, 1), bug ? 1000 : 999);
}
