// One finding, in each form and place that a report can have.
//
// shell: $CTL run --log-file log.%p -- $APP || test $? = 86
// shell: cat log.[0-9]*
// prints: ERROR: gpusafe: out-of-bounds write of 2 bytes
// checked: any
//
// case: json
// flags: --format json
// exit: 86
// says: "kind":"out-of-bounds"
// says: "thread":[10,0,0]
// says: "type":"summary"
// checked: any
//
// case: sarif
// shell: $CTL run --format sarif --log-file out.sarif -- $APP || test $? = 86
// shell: cat out.sarif
// prints: "2.1.0"
// prints: "startLine"
// prints: formats.cu
// checked: any
// needs: source lines
//
// case: copied-elsewhere
// shell: mkdir 'a folder'; cp $CTL ${CTL%/*}/libgpusafe.so 'a folder'
// shell: 'a folder'/gpusafectl run -- $APP
// finding: out-of-bounds write of 2 bytes
//
// case: demo
// shell: $CTL demo 2>&1 || test $? = 86
// prints: ERROR: gpusafe: out-of-bounds
// prints: 1 of 1 kernels checked exactly
// checked: any

#include "../harness.cuh"

__global__ void fill(short *out) { out[threadIdx.x] = 1; }

int main() {
    fill<<<1, 11>>>(device_array<short>(10));
    finish();
}
