// Blocks are freed by a kernel without PTX or checks, whose module is loaded after they were allocated.
// Rounds of a quarter of the heap's limit find room only if each `free` has worked.
//
// nvcc: -gencode arch=compute_90,code=sm_90
// with: across-modules.part.cu
// flags: --kernel-exclude consume
// says: in-kernel malloc is not checked
// checked: some

#include "../../harness.cuh"

void sum_and_free(int **lists, int threads, int length, int *sums);

constexpr int LENGTH = 8 << 10;

__global__ void make(int **lists) {
    int *items = (int *)malloc(LENGTH * sizeof(int));
    for (int i = 0; i < LENGTH; i++) items[i] = i % 7 * threadIdx.x;
    lists[threadIdx.x] = items;
}

int main() {
    int **lists = device_array<int *>(64), *sums = device_array<int>(64);
    for (int round = 0; round < 8; round++) {
        make<<<1, 64>>>(lists);
        finish();
        sum_and_free(lists, 64, LENGTH, sums);
    }
    print_digest("sums", sums, 64);
}
