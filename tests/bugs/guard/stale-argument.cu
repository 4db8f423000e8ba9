// Of several queued kernels without checks, one is given a freed buffer.
//
// nvcc: -g
// shell: $CTL run --mode guard -- $APP "$@" 2> log || status=$?
// shell: sed "/or else/,/found at/d" log >&2; exit $status
// finding: use-after-free
// at: made freed
// says: drain(int*)
// says: by this launch, which was given that allocation
// never: refill(int*)
// checked: none

#include "../bug.cuh"

__global__ void refill(int *level) { *level += 1; }
__global__ void drain(int *level) { *level -= 1; }

void run(bool bug) {
    int *tank = device_array<int>(1), *spare;
    CHECK(cudaMalloc(&spare, 3000)); // <- made
    if (bug) CHECK(cudaFree(spare)); // <- freed
    refill<<<1, 1>>>(tank);
    drain<<<1, 1>>>(spare);
    refill<<<1, 1>>>(tank);
}
