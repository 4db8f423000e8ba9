// Two translation units print, so the linked module has two strings of one name.
//
// nvcc: -rdc=true
// with: strings-across-units.part.cu
// prints: first unit 0
// prints: and the second 1

#include "../../harness.cuh"

__global__ void speak_second(int *count);
__global__ void speak_first(int *count) { printf("first unit %d\n", (*count)++); }

int main() {
    int *count = device_array<int>(1);
    speak_first<<<1, 1>>>(count);
    speak_second<<<1, 1>>>(count);
    finish();
}
