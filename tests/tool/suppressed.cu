// Accesses whose findings are suppressed happen if they cannot fault, and are left out if they might.
//
// shell: echo kernel:meant > known
// shell: $CTL run --provenance strict --suppressions known -- $APP pool
// says: suppressed
// prints: pool: 77
//
// case: released
// shell: echo kernel:meant > known
// shell: $CTL run --provenance strict --suppressions known -- $APP released
// says: suppressed
// prints: released: 77
//
// case: strict
// shell: echo kernel:meant > known
// shell: $CTL run --provenance strict --suppressions known -- $APP strict
// says: suppressed
// prints: strict: 77
//
// case: managed
// shell: echo kernel:meant > known
// shell: $CTL run --provenance strict --suppressions known -- $APP managed
// says: suppressed
// prints: managed: 77
//
// case: vector
// shell: echo kernel:meant > known
// shell: $CTL run --provenance strict --suppressions known -- $APP vector
// says: suppressed
// prints: vector: 77
//
// case: lock
// shell: echo kernel:meant > known
// shell: $CTL run --provenance strict --suppressions known -- $APP lock
// says: suppressed
// prints: lock: 77
//
// case: shared
// shell: echo kernel:meant > known
// shell: $CTL run --provenance strict --suppressions known -- $APP shared
// says: suppressed
// prints: shared: 77
//
// case: guard
// shell: echo kernel:meant > known
// shell: $CTL run --provenance strict --suppressions known -- $APP guard
// says: suppressed
// prints: guard: 0

#include "../pools.cuh"

__global__ void fill(int *values) { values[threadIdx.x] = 77; }

__global__ void meant_load(const int *values, long index, int *out) { *out = values[index]; }

__global__ void meant_vector(const int4 *values, int index, int *out) {
    int4 four = values[index];
    out[0] = four.y;
    out[1] = four.x ^ four.z ^ four.w;
}

// With more failures than a kernel may have at a site that it could be waiting at.
__global__ void meant_lock(int *values, long index, int *out) { *out = atomicCAS(values + index, 0, 1); }

// One launch measures the distance between the arrays, and the next indexes the first by it.
__global__ void meant_shared(int *out, int *distance, int index, bool measures) {
    __shared__ int first[32], second[32];
    first[threadIdx.x] = 1, second[threadIdx.x] = 77;
    __syncthreads();
    if (measures) *distance = (int)(__cvta_generic_to_shared(second) - __cvta_generic_to_shared(first)) / 4;
    else *out = first[index] + second[threadIdx.x] - 77;
}

int main(int, char **argv) {
    auto is = [&](const char *kind) { return strcmp(argv[1], kind) == 0; };
    int *own = device_array<int>(1024), *other = device_array<int>(10), *out = device_array<int>(2);
    if (is("managed")) CHECK(cudaMallocManaged(&other, 40));
    fill<<<1, 1024>>>(own);
    fill<<<1, 10>>>(other);
    if (is("pool") || is("released")) {
        gpusafe_register(own, 256);
        gpusafe_register(own + 512, 256);
    }
    if (is("pool")) meant_load<<<1, 1>>>(own, 512, out);
    if (is("released")) gpusafe_release(own), meant_load<<<1, 1>>>(own, 1, out);
    if (is("strict") || is("managed")) meant_load<<<1, 1>>>(own, other - own, out);
    if (is("vector")) meant_vector<<<1, 1>>>((int4 *)other, 2, out);
    if (is("lock")) meant_lock<<<300, 256>>>(own, other - own, out);
    if (is("shared")) {
        meant_shared<<<1, 32>>>(out, out + 1, 0, true);
        meant_shared<<<1, 32>>>(out, out + 1, read_back(out + 1), false);
    }
    if (is("guard")) fill<<<1, 1>>>(out), meant_load<<<1, 1>>>(own, 1030, out);
    finish();
    printf("%s: %d\n", argv[1], read_back(out));
}
