// A kernel writes to host memory that was unregistered, at once or so many registrations later.
//
// nvcc: -g
// each: 0 25
// finding: use-after-free write
// at: freed
// says: 1000-byte allocation

#include "../allocators.cuh"

__global__ void signal_host(char *flag) { *flag = 1; }

void run(bool bug) {
    int reachable;
    CHECK(cudaDeviceGetAttribute(&reachable, cudaDevAttrPageableMemoryAccess, 0));
    if (reachable) skip("kernels may use any host memory here");
    void *flag, *other;
    CHECK(register_new(&flag, 1000));
    if (bug) CHECK(cudaHostUnregister(flag)); // <- freed
    for (int i = atoi(first_argument); i > 0; i--) CHECK(register_new(&other, 1000));
    signal_host<<<1, 1>>>((char *)flag);
}
