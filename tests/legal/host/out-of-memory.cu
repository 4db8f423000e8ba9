// A program takes all memory, gives it back, and gets it again in one piece.
//
// alone: it fills the GPU

#include "../../harness.cuh"

constexpr size_t PIECE = 8ul << 30;

__global__ void touch_last(char *buffer, size_t size) { buffer[size - 1] = 1; }

int main() {
    char *pieces[256], *whole;
    int count = 0;
    cudaError_t status;
    while ((status = cudaMalloc(&pieces[count], PIECE)) == cudaSuccess) REQUIRE(++count < 256);
    REQUIRE(status == cudaErrorMemoryAllocation && cudaGetLastError() == status);
    if (count == 0) skip("needs 8 GiB of GPU memory");
    touch_last<<<1, 1>>>(pieces[count - 1], PIECE);
    for (int i = 0; i < count; i++) CHECK(cudaFree(pieces[i]));
    finish();

    size_t available, total;
    CHECK(cudaMemGetInfo(&available, &total));
    REQUIRE(available >= count * PIECE);
    size_t size = available - (64 << 20);
    CHECK(cudaMalloc(&whole, size));
    touch_last<<<1, 1>>>(whole, size);
    finish();
}
