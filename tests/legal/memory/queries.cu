// The range and the attributes of a pointer are those of the program's own allocation.
//
// nvcc: -lcuda
// checked: any

#include "../../driver.cuh"

template <class T> T attribute(CUpointer_attribute which, CUdeviceptr pointer) {
    T value = {};
    CHECK(cuPointerGetAttribute(&value, which, pointer));
    return value;
}

void describe(const char *kind, void *buffer, size_t size) {
    CUdeviceptr start = (CUdeviceptr)buffer, last = start + size - 1, base;
    size_t length;
    CHECK(cuMemGetAddressRange(&base, &length, last));
    printf("%s of %zu: range %lld %zu\n", kind, size, base - start, length);
    base = attribute<CUdeviceptr>(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, last);
    printf("start %lld\n", base - start);
    printf("size %zu\n", attribute<size_t>(CU_POINTER_ATTRIBUTE_RANGE_SIZE, last));
    for (auto which : {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                       CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                       CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE}) {
        printf("attribute %d is %u\n", which, attribute<unsigned>(which, last));
    }
    CUpointer_attribute several[] = {CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                                     CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    void *answers[] = {&base, &length};
    CHECK(cuPointerGetAttributes(2, several, answers, last));
    printf("together %lld %zu\n", base - start, length);
}

int main() {
    for (size_t size : {1, 1000, 3'000'001}) {
        void *buffer = device_array<char>(size), *other = device_array<char>(size);
        describe("device", buffer, size);
        CUcontext context;
        CHECK(cuCtxGetCurrent(&context));
        auto pointer = (CUdeviceptr)buffer;
        REQUIRE(attribute<CUcontext>(CU_POINTER_ATTRIBUTE_CONTEXT, pointer) == context);
        REQUIRE(attribute<uint64_t>(CU_POINTER_ATTRIBUTE_BUFFER_ID, pointer) !=
                attribute<uint64_t>(CU_POINTER_ATTRIBUTE_BUFFER_ID, (CUdeviceptr)other));
        unsigned on = 1;
        CHECK(cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, pointer));

        CHECK(cudaFree(buffer));
        cudaPointerAttributes freed;
        CHECK(cudaPointerGetAttributes(&freed, buffer));
        printf("freed: type %d\n", freed.type);

        CHECK(cudaMallocManaged(&buffer, size));
        describe("managed", buffer, size);
        CHECK(cudaMallocHost(&buffer, size));
        describe("pinned", buffer, size);
    }
}
