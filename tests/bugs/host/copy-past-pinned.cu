// A copy from the device is longer than the pinned buffer that receives it.
//
// nvcc: -g
// finding: out-of-bounds write
// at: bug
// says: 300-byte allocation
// checked: any

#include "../bug.cuh"

void run(bool bug) {
    char *device = device_array<char>(400), *pinned;
    CHECK(cudaMallocHost(&pinned, bug ? 300 : 400));
    CHECK(cudaMemcpyAsync(pinned, device, 400, cudaMemcpyDeviceToHost)); // <- bug
}
