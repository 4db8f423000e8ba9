// Pinned, registered and managed buffers, used to their last byte by both sides and made again.

#include "../../harness.cuh"

__global__ void increment(char *bytes, int size) {
    for (int i = threadIdx.x; i < size; i += blockDim.x) bytes[i]++;
}

void exercise(char *host, char *device, int size) {
    memset(host, 3, size);
    increment<<<1, 128>>>(device, size);
    finish();
    host[size - 1] += 10;
    cudaPointerAttributes attributes;
    CHECK(cudaPointerGetAttributes(&attributes, host + size - 1));
    printf("type %d %d\n", attributes.type, attributes.devicePointer == device + size - 1);
    print_digest("bytes", host, size);
}

int main() {
    char *block = (char *)aligned_alloc(4096, 1 << 20), *host, *device;
    for (int size : {1, 512, 4096, 100'001, 512}) {
        CHECK(cudaHostAlloc(&host, size, cudaHostAllocMapped | cudaHostAllocPortable));
        CHECK(cudaHostGetDevicePointer(&device, host, 0));
        unsigned flags;
        CHECK(cudaHostGetFlags(&flags, host));
        printf("flags %u, aligned %d\n", flags, uintptr_t(host) % 256 == 0);
        exercise(host, device, size);
        CHECK(cudaFreeHost(host));

        CHECK(cudaHostRegister(block + 100, size, cudaHostRegisterMapped));
        CHECK(cudaHostGetDevicePointer(&device, block + 100, 0));
        exercise(block + 100, device, size);
        CHECK(cudaHostUnregister(block + 100));
        // It is ordinary memory again, of which a copy may use more than was registered.
        CHECK(cudaMemcpy(block, device_array<char>(size + 200), size + 200, cudaMemcpyDefault));

        CHECK(cudaMallocManaged(&host, size));
        cudaMemLocation gpu = {cudaMemLocationTypeDevice, 0};
        CHECK(cudaMemAdvise(host, size, cudaMemAdviseSetAccessedBy, gpu));
        CHECK(cudaMemPrefetchAsync(host, size, gpu, 0));
        CHECK(cudaStreamAttachMemAsync(0, host, size, cudaMemAttachGlobal));
        finish();
        exercise(host, host, size);
        CHECK(cudaFree(host));
    }
}
