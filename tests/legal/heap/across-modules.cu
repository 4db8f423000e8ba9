// A vector that grows on the heap, in one module, is read and freed by a kernel of another.
//
// with: across-modules.part.cu
//
// case: freed-unchecked
// flags: --kernel-exclude consume
// checked: some
//
// case: made-unchecked
// flags: --kernel-exclude grow
// checked: some

#include "../../harness.cuh"

void sum_and_free(int **lists, int threads, int length, int *sums);

__global__ void grow(int **lists, int length) {
    int *items = nullptr, capacity = 0;
    for (int count = 0; count < length; count++) {
        if (count == capacity) {
            capacity = capacity * 2 + 1;
            int *larger = (int *)malloc(capacity * sizeof(int));
            memcpy(larger, items, count * sizeof(int));
            free(items);
            items = larger;
        }
        items[count] = count * threadIdx.x;
    }
    lists[threadIdx.x] = items;
}

int main() {
    int **lists = device_array<int *>(64), *sums = device_array<int>(64);
    grow<<<1, 64>>>(lists, 127);
    sum_and_free(lists, 64, 127, sums);
    print_digest("sums", sums, 64);
}
