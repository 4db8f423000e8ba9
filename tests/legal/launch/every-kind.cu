// Each way to launch a kernel from the host writes to the buffer it should, and to no other.
//
// case: guard
// flags: --mode guard
// checked: none

#include "../../launchers.cuh"

__global__ void add_index(int *out) { atomicAdd(&out[threadIdx.x], threadIdx.x); }

int main() {
    for (const Launcher &launcher : LAUNCHERS) {
        Job job = {add_index, device_array<int>(32), device_array<int>(32)};
        launcher.launch(job);
        printf("%s %d %d\n", launcher.name, read_back(job.buffer + 31), read_back(job.decoy + 31));
    }
}
