// A correct program, for the options that tell how it was checked and for the cache.
//
// flags: --stats --require-checked 100
// says: 2 allocations
// says: overhead
// says: gather(float const*, int const*, float*)
//
// case: no-ptx
// nvcc: -gencode arch=compute_90,code=sm_90
// flags: --machine-code off
// flags: --require-checked 50
// exit: 87
// says: compute_
// checked: none
//
// case: never-loaded
// shell: $CTL run --require-checked 50 -- env -u LD_PRELOAD $APP
// exit: 87
// checked: none
//
// case: cache
// shell: $CTL run --cache-dir cache -- $APP > cold 2> /dev/null
// shell: find cache -type f -printf '%i %s %p\n' > before; test -s before
// shell: $CTL run --cache-dir cache -- $APP > warm
// shell: find cache -type f -printf '%i %s %p\n' | cmp - before; cmp cold warm
//
// case: cache-raced
// shell: $CTL run --cache-dir cache -- sh -c 'for i in 1 2 3 4; do $APP & done; wait' > all
// shell: test $(wc -l < all) = 4; test $(sort -u all | wc -l) = 1
// says: 4 processes
//
// case: cache-truncated
// shell: $CTL run --cache-dir cache -- $APP > cold 2> /dev/null
// shell: find cache -type f -exec truncate -s 100 {} +
// shell: $CTL run --cache-dir cache -- $APP > mended; cmp cold mended
//
// case: cache-unusable
// shell: touch file; $APP > native; $CTL run --cache-dir file/cache -- $APP | cmp - native
// says: compiled modules are not cached
//
// case: cache-shared
// shell: mkdir -m 777 cache; $CTL run --cache-dir cache -- $APP; rmdir cache
// says: other users can write there
//
// case: cache-full
// nvcc: -arch=compute_90
// shell: $CTL run --cache-dir cache -- sh -c 'ulimit -f 8; CUDA_CACHE_DISABLE=1 exec $APP' > limited
// shell: $APP | cmp - limited
// says: compiled modules are not cached

#include "../harness.cuh"

__global__ void gather(const float *in, const int *order, float *out) {
    out[threadIdx.x] = in[order[threadIdx.x]];
}

int main() {
    float *values = device_noise<float>(200);
    gather<<<1, 100>>>(values, device_noise<int>(100), values + 100);
    print_digest("values", values, 200);
}
