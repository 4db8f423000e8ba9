// Addresses that are out of bounds only on paths that are not taken, and launches that do nothing.

#include "../../harness.cuh"

__global__ void blur(const float *in, float *out, const float *bias, int width, int height) {
    int x = thread_index(), y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= width || y >= height) return;
    float sum = bias ? bias[x] : 0;
    for (int dy = -1; dy <= 1; dy++)
        for (int dx = -1; dx <= 1; dx++)
            if (unsigned(x + dx) < width && unsigned(y + dy) < height)
                sum += in[(y + dy) * width + x + dx];
    out[y * width + x] = sum;
}

// The loop's limit is far beyond the buffer, but it always ends early.
__global__ void find_zero(const int *values, int limit, int *place) {
    for (int i = 0; i < limit; i++) {
        if (values[i] == 0) {
            *place = i;
            return;
        }
    }
}

// A prefetch may name any address.
__global__ void look_ahead(const int *values, int *out) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(values + 16)));
    *out += values[0];
}

int main() {
    float *out = device_array<float>(37 * 21), *freed = device_array<float>(1);
    blur<<<dim3(3, 2), dim3(16, 16)>>>(device_noise<float>(37 * 21), out, nullptr, 37, 21);
    print_digest("blur", out, 37 * 21);
    CHECK(cudaFree(freed));
    blur<<<1, 32>>>(freed, nullptr, freed, 0, 0);

    int host[] = {3, 2, 1, 0}, *values = device_copy(host, 4), *place = device_array<int>(1);
    find_zero<<<1, 1>>>(values, 1 << 30, place);
    find_zero<<<1, 1>>>(nullptr, -5, nullptr);
    look_ahead<<<1, 1>>>(values, place);
    printf("%d\n", read_back(place));
}
