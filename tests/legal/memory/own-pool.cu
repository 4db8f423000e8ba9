// A pool reuses bytes while earlier kernels are queued, its objects touch, and biased pointers lie in them.

#include <algorithm>
#include <vector>

#include "../../pools.cuh"

__global__ void fill_backwards(int *end, int count) { end[-1 - (int)threadIdx.x] = count; }

__global__ void add_one_based(int *values) { values[threadIdx.x + 1] += threadIdx.x; }

__global__ void passed(int *biased, int first) { biased[first + int(threadIdx.x)] += 3; }

__global__ void loaded(int *const *slot, int first) { (*slot)[first + int(threadIdx.x)] *= 5; }

// Each chunk is reached from the middle of the first, while that is live and after its release.
void biased(int stride) {
    int *pool = device_array<int>(4 * stride), *place = pool + 40, **slot = device_copy(&place, 1);
    for (int chunk = 0; chunk < 4; chunk++) gpusafe_register(pool + chunk * stride, 256 * sizeof(int));
    for (int from : {0, 1}) {
        for (int chunk = from; chunk < 4; chunk++) {
            passed<<<1, 256>>>(place, chunk * stride - 40);
            loaded<<<1, 256>>>(slot, chunk * stride - 40);
        }
        finish();
        if (from == 0) gpusafe_release(pool);
    }
    printf("%d\n", read_back(pool + stride));
}

__global__ void within(int *biased, int first, int end) {
    int i = threadIdx.x;
    if (i >= first && i < end) biased[i] += 7;
}

__global__ void owned(int *biased, const int *owners, int owner) {
    int i = threadIdx.x;
    if (owners[i] == owner) biased[i] += 11;
}

__global__ void with_boundary(int *biased, int first) {
    int i = first + threadIdx.x;
    if (i < 1) biased[0] = 5;
    else biased[i] += 3;
}

// Chunks that touch are all reached from the very start of the first, also after its release.
void chunked(int before, std::vector<int> starts) {
    int *pool = device_array<int>(2048), *all = pool + before, **slot = device_copy(&all, 1), owner[1024];
    int count = starts.size() - 1;
    gpusafe_register(pool, before * sizeof(int));
    for (int chunk = 0; chunk < count; chunk++) {
        gpusafe_register(all + starts[chunk], (starts[chunk + 1] - starts[chunk]) * sizeof(int));
        std::fill(owner + starts[chunk], owner + starts[chunk + 1], chunk);
    }
    int *owners = device_copy(owner, 1024);
    for (int from = 0; from < count; from++) {
        for (int chunk = from; chunk < count; chunk++) {
            int first = starts[chunk], end = starts[chunk + 1];
            passed<<<1, end - first>>>(all, first);
            loaded<<<1, end - first>>>(slot, first);
            with_boundary<<<1, end - first>>>(all, first);
            within<<<1, 1024>>>(all, first, end);
            owned<<<1, 1024>>>(all, owners, chunk);
        }
        finish();
        if (from < count - 1) gpusafe_release(all + starts[from]);
    }
    printf("%d\n", read_back(all + 1000));
}

// So are chunks with padding or a redzone between them.
void spaced(int count, int stride) {
    const int CHUNKS = 20;
    int *pool = device_array<int>(CHUNKS * stride), **slot = device_copy(&pool, 1);
    for (int chunk = 0; chunk < CHUNKS; chunk++) gpusafe_register(pool + chunk * stride, count * sizeof(int));
    for (int from = 0; from < CHUNKS; from++) {
        for (int chunk = from; chunk < CHUNKS; chunk++) {
            passed<<<1, count>>>(pool, chunk * stride);
            passed<<<1, count>>>(pool + (CHUNKS - 1) * stride, (chunk + 1 - CHUNKS) * stride);
            loaded<<<1, count>>>(slot, chunk * stride);
        }
        finish();
        printf("%d\n", read_back(pool + from * stride + count - 1));
        gpusafe_release(pool + from * stride);
    }
}

__global__ void flagged(int *biased, int first, const char *flag, const int *wanted) {
    if (wanted[threadIdx.x] == 0) biased[first + int(threadIdx.x)] += *flag + 1;
}

// Small chunks come and go, and each is reached from the released one below it.
void in_turn(int *pool) {
    int *next = pool + 32, *zeros = device_array<int>(32);
    CHECK(cudaMemset(pool, 0, 4096));
    gpusafe_register(pool + 512, 1);
    for (int *chunk : {pool, next, pool, next}) {
        gpusafe_register(chunk, 128);
        int *other = chunk == pool ? next : pool;
        passed<<<1, 32>>>(other, chunk - other);
        passed<<<1, 32>>>(other + 31, chunk - other - 31);
        flagged<<<1, 32>>>(other, chunk - other, (char *)(pool + 512), zeros);
        printf("%d\n", read_back(chunk));
        gpusafe_release(chunk);
        // This has the shadow painted while both are released.
        loaded<<<1, 1>>>(device_copy(&zeros, 1), 0);
    }
}

int main() {
    in_turn(device_array<int>(1024));
    int *tagged;
    for (int i = 0; i < 300; i++) CHECK(cudaMallocAsync(&tagged, 4096, 0));
    in_turn(tagged);
    for (int stride : {384, 100'000, 256, 251, 250}) spaced(250, stride);
    for (int before : {0, 256}) {
        chunked(before, {0, 256, 512, 768, 1024});
        chunked(before, {0, 128, 640, 1024});
        chunked(before, {0, 100, 333, 1024});
    }
    for (int stride : {256, 384, 100'000}) biased(stride);
    int *pool = device_array<int>(1024);
    for (int count : {64, 200, 7}) {
        gpusafe_register(pool, count * sizeof(int));
        gpusafe_register(pool + count, count * sizeof(int));
        fill_backwards<<<1, count>>>(pool + count, count);
        add_one_based<<<1, count>>>(pool + count - 1);
        gpusafe_release(pool);
        gpusafe_release(pool + count);
    }
    gpusafe_forget(pool, 1024 * sizeof(int));
    add_one_based<<<1, 1000>>>(pool);
    printf("%d %d\n", read_back(pool + 3), read_back(pool + 300));
}
