// The second module of across-modules.cu.

__global__ void consume(int **lists, int length, int *sums) {
    int *items = lists[threadIdx.x];
    for (int i = 0; i < length; i++) sums[threadIdx.x] += items[i];
    free(items);
}

void sum_and_free(int **lists, int threads, int length, int *sums) {
    consume<<<1, threads>>>(lists, length, sums);
}
