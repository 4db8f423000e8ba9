// The heap runs out at about its size limit, and what is freed serves other sizes.

#include "../../harness.cuh"

constexpr size_t LIMIT = 16 << 20;

// Allocates until `malloc` fails, then frees everything.
__global__ void exhaust(size_t size, size_t *obtained) {
    void **chain = nullptr;
    for (*obtained = 0; *obtained <= 2 * LIMIT; *obtained += size) {
        void **block = (void **)malloc(size);
        if (!block) break;
        ((char *)block)[size - 1] = 1;
        *block = chain;
        chain = block;
    }
    while (chain) {
        void **next = (void **)*chain;
        free(chain);
        chain = next;
    }
}

__global__ void edge_sizes(void **out) {
    free(out[0] = malloc(0));
    free(out[1] = malloc(size_t(1) << 40));
}

int main() {
    size_t limit, *obtained = device_array<size_t>(1);
    CHECK(cudaDeviceSetLimit(cudaLimitMallocHeapSize, LIMIT));
    for (size_t size : {1'000'000, 50'000, 300'000}) {
        exhaust<<<1, 1>>>(size, obtained);
        size_t total = read_back(obtained);
        fprintf(stderr, "%zu bytes in objects of %zu\n", total, size);
        REQUIRE(total >= LIMIT / 4 && total <= LIMIT + LIMIT / 4);
    }
    void **results = device_array<void *>(2);
    edge_sizes<<<1, 1>>>(results);
    REQUIRE(read_back(results + 1) == nullptr);
    CHECK(cudaDeviceGetLimit(&limit, cudaLimitMallocHeapSize));
    printf("%zu\n", limit);
}
