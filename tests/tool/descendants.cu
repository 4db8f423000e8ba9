// A finding counts wherever in the process tree it occurs, and whatever becomes of the process.
//
// shell: $CTL run -- sh -c '$APP ok; $APP bug; $APP ok; exit 0'
// finding: out-of-bounds write
// says: 3 processes
// checked: all
//
// case: killed
// shell: $CTL run --on-error continue -- sh -c '$APP killed; exit 0'
// finding: out-of-bounds write
// says: SUMMARY: gpusafe: 1 finding
//
// case: unsynchronised-exit
// args: hasty
// finding: out-of-bounds write
//
// case: own-status
// shell: $CTL run -- sh -c '$APP ok; exit 5'
// exit: 5
//
// case: without-gpusafectl
// shell: LD_PRELOAD=${CTL%/*}/libgpusafe.so GPUSAFE=1 $APP bug
// finding: out-of-bounds write
//
// case: switched-off
// shell: LD_PRELOAD=${CTL%/*}/libgpusafe.so GPUSAFE=0 $APP bug
// never: gpusafe
// checked: any

#include <signal.h>

#include "../harness.cuh"

__global__ void poke(int *values, int index) { values[index] = 1; }

int main(int, char **argv) {
    poke<<<1, 1>>>(device_array<int>(10), strcmp(argv[1], "ok") == 0 ? 9 : 10);
    if (strcmp(argv[1], "hasty") == 0) return 0;
    finish();
    if (strcmp(argv[1], "killed") == 0) raise(SIGKILL);
}
