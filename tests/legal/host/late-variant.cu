// A kernel waits for another that has run before, but now needs other checks. Loading those would
// wait for the first, so that launch does without.
//
// checked: any

#include "../../harness.cuh"

__global__ void consume(volatile int *flag, int *waited_in_vain) {
    for (int milliseconds = 0; *flag == 0 && milliseconds < 15000; milliseconds++) __nanosleep(1'000'000);
    *waited_in_vain = *flag == 0;
}

// Only the data says that the threads beyond the buffer do nothing.
__global__ void produce(int *flags, const int *count) {
    if (threadIdx.x < *count) flags[threadIdx.x] = 1;
}

int main() {
    int one = 1, *count = device_copy(&one, 1), *flag = device_array<int>(1), *waited_in_vain = device_array<int>(1);
    cudaStream_t first = new_stream(), second = new_stream();
    produce<<<1, 1>>>(device_array<int>(1), count);
    finish();
    consume<<<1, 1, 0, first>>>(flag, waited_in_vain);
    produce<<<1, 32, 0, second>>>(flag, count);
    REQUIRE(!read_back(waited_in_vain));
    produce<<<1, 32>>>(flag, count);
    finish();
}
