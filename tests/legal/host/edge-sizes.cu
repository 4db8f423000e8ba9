// Sizes of zero, sizes that no GPU has, pitches and bad launches get CUDA's own answers.
//
// case: guard
// flags: --mode guard
// checked: none

#include "../../harness.cuh"

#define SHOW(...) printf("%s: %s\n", #__VA_ARGS__, cudaGetErrorName(__VA_ARGS__))

__global__ void fill_rows(char *rows, size_t pitch, int width) {
    for (int x = threadIdx.x; x < width; x += blockDim.x) rows[blockIdx.x * pitch + x] = x;
}

int main() {
    char *buffer = nullptr, host[4];
    size_t pitch = 0;
    SHOW(cudaMalloc(&buffer, 0));
    printf("%d\n", buffer == nullptr);
    SHOW(cudaFree(buffer));
    SHOW(cudaMallocPitch(&buffer, &pitch, 0, 5));
    SHOW(cudaMallocAsync(&buffer, 0, 0));
    SHOW(cudaMallocHost(&buffer, 0));
    for (size_t size : {1ul << 39, 1ul << 45, 1ul << 63, ~0ul}) SHOW(cudaMalloc(&buffer, size));
    SHOW(cudaMallocPitch(&buffer, &pitch, 1 << 20, 1 << 20));
    SHOW(cudaGetLastError());

    for (int width : {1, 100, 512, 513, 70'001}) {
        CHECK(cudaMallocPitch(&buffer, &pitch, width, 33));
        CHECK(cudaMemset(buffer, 0, pitch * 33));
        fill_rows<<<33, 64>>>(buffer, pitch, width);
        printf("pitch %zu, aligned %d\n", pitch, uintptr_t(buffer) % 256 == 0);
        print_digest("rows", buffer, pitch * 33);
    }
    SHOW(cudaMemcpy(host, buffer + pitch * 33, 0, cudaMemcpyDeviceToHost));
    SHOW(cudaMemset(buffer + pitch * 33, 0, 0));
    fill_rows<<<0, 64>>>(buffer, pitch, 1);
    SHOW(cudaGetLastError());
    fill_rows<<<1, 2048>>>(buffer, pitch, 1);
    SHOW(cudaGetLastError());
    finish();
}
