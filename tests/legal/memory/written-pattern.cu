// Memory is written with the very value that `--uninitialised` fills it with, and then read.
//
// each: words vectors host memset clone graph managed
// flags: --uninitialised

#include "../../harness.cuh"

constexpr unsigned PATTERN = 0x7ff67fb9, COUNT = 1 << 18;

__global__ void count_from(unsigned *out, unsigned first) {
    out[thread_index()] = first + thread_index();
}

__global__ void spread(uint4 *out, unsigned value) {
    out[thread_index()] = {value, value, value, value};
}

__global__ void count_others(const unsigned *in, unsigned *others) {
    if (in[thread_index()] != PATTERN) atomicAdd(others, 1);
}

int main(int, char **argv) {
    auto is = [&](const char *name) { return strcmp(argv[1], name) == 0; };
    unsigned *values, *blank, *others = device_array<unsigned>(1);
    unsigned *host = (unsigned *)malloc(4 * COUNT);
    for (unsigned i = 0; i < COUNT; i++) host[i] = PATTERN;
    CHECK(is("managed") ? cudaMallocManaged(&values, 4 * COUNT) : cudaMalloc(&values, 4 * COUNT));
    CHECK(cudaMalloc(&blank, 4 * COUNT));
    auto clone = [&](cudaStream_t stream) {
        CHECK(cudaMemcpyAsync(values, blank, 4 * COUNT, cudaMemcpyDefault, stream));
    };
    if (is("words")) count_from<<<COUNT / 256, 256>>>(values, PATTERN - 1000);
    if (is("vectors")) spread<<<COUNT / 1024, 256>>>((uint4 *)values, PATTERN);
    if (is("host")) CHECK(cudaMemcpy(values, host, 4 * COUNT, cudaMemcpyDefault));
    for (int byte = 0; byte < 4 && is("memset"); byte++) {
        CHECK(cudaMemset2D((char *)values + byte, 4, PATTERN >> 8 * byte & 255, 1, COUNT));
    }
    if (is("clone")) clone(0);
    if (is("graph")) replay(instantiate(capture(clone)));
    for (unsigned i = 0; i < COUNT && is("managed"); i++) values[i] = PATTERN - 1000 + i;
    count_others<<<COUNT / 256, 256>>>(values, others);
    unsigned found = read_back(others);
    // Natively, what was cloned is anything.
    printf("%u\n", is("clone") || is("graph") ? 0 : found);
}
