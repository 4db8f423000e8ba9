// After a finding, a program that has written to a buffered file ends in one of several ways.
//
// shell: $CTL run -- $APP "$@" || status=$?
// shell: cat log; exit $status
// each: swallows exits aborts
// finding: out-of-bounds write of 4 bytes
// prints: before the bug
// prints: the wait gave 700, the later kernel left 0, the next call gave 700, the free gave 0
//
// case: spins
// shell: $CTL run -- $APP spins || status=$?
// shell: cat log; exit $status
// finding: out-of-bounds write of 4 bytes
// prints: before the bug
// extra-seconds: 20
//
// case: preloaded
// shell: LD_PRELOAD=$(dirname $CTL)/libgpusafe.so GPUSAFE=1 $APP swallows
// finding: out-of-bounds write of 4 bytes

#include "../harness.cuh"

__global__ void store_at(int *buffer, int index) { buffer[index] = 1; }

int main(int, char **argv) {
    auto is = [&](const char *name) { return strcmp(argv[1], name) == 0; };
    FILE *log = fopen("log", "w");
    int *buffer = device_array<int>(100), *done;
    CHECK(cudaMallocHost(&done, sizeof *done));
    *done = 0;
    fputs("before the bug\n", log);
    store_at<<<1, 1>>>(buffer, 100);
    store_at<<<1, 1>>>(done, 0);
    while (is("spins") && !*(volatile int *)done) {}
    int wait = cudaDeviceSynchronize(), left = *done, next = cudaMemset(buffer, 0, 4);
    fprintf(log, "the wait gave %d, the later kernel left %d, the next call gave %d, ", wait, left, next);
    fprintf(log, "the free gave %d\n", cudaFree(buffer));
    if (is("aborts")) abort();
    if (is("exits")) exit(3);
}
