// A kernel waits for another, whose first launch comes later. That needs the other to be loaded
// already, in one of the two ways that CUDA documents.
//
// args: asked
//
// case: eager

#include "../../harness.cuh"

__global__ void consume(volatile int *flag, int *waited_in_vain) {
    for (int milliseconds = 0; *flag == 0 && milliseconds < 8000; milliseconds++) __nanosleep(1'000'000);
    *waited_in_vain = *flag == 0;
}

__global__ void produce(int *flag) { *flag = 1; }

int main(int argc, char **) {
    if (argc == 1) setenv("CUDA_MODULE_LOADING", "EAGER", 1);
    int *flag = device_array<int>(1), *waited_in_vain = device_array<int>(1);
    cudaStream_t first = new_stream(), second = new_stream();
    cudaFuncAttributes attributes;
    if (argc > 1) CHECK(cudaFuncGetAttributes(&attributes, produce));
    consume<<<1, 1, 0, first>>>(flag, waited_in_vain);
    produce<<<1, 1, 0, second>>>(flag);
    finish();
    REQUIRE(!read_back(waited_in_vain));
}
