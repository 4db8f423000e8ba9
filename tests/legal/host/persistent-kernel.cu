// While a kernel waits for the host, calls that natively do not wait for the device must return.
//
// case: guard
// flags: --mode guard
// checked: none

#include "../../gate.cuh"

__global__ void touch(char *const *slot) { **slot = 1; }

void use(char *buffer, char **slot, cudaStream_t stream) {
    CHECK(cudaMemcpyAsync(slot, &buffer, sizeof buffer, cudaMemcpyHostToDevice, stream));
    touch<<<1, 1, 0, stream>>>(slot);
}

int main() {
    cudaStream_t background = new_stream(), stream = new_stream();
    char **slot = device_array<char *>(1), *buffer;
    volatile Signal *signal = new_signal();
    // The pool keeps its memory, and the kernel is loaded, before the wait begins.
    cudaMemPool_t pool;
    uint64_t keep_all = ~0ul;
    CHECK(cudaDeviceGetDefaultMemPool(&pool, 0));
    CHECK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep_all));
    CHECK(cudaMallocAsync(&buffer, 600 << 20, stream));
    use(buffer, slot, stream);
    CHECK(cudaFreeAsync(buffer, stream));
    finish();

    hold<<<1, 1, 0, background>>>(signal);
    for (size_t size : {100, 70'000, 5 << 20, 300 << 20, 500 << 20, 200}) {
        CHECK(cudaMallocAsync(&buffer, size, stream));
        use(buffer, slot, stream);
        CHECK(cudaFreeAsync(buffer, stream));
        CHECK(cudaStreamSynchronize(stream));
        REQUIRE(*signal == WAIT);
    }
    open_gate(signal);
    finish();
}
