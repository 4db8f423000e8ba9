// A kernel without checks can read the table of bounds, but not change it.
//
// shell: $CTL run --kernel-exclude rewrite -- $APP 2>&1 || true
// prints: read: cudaSuccess
// never: write: cudaSuccess
// checked: any

#include "../harness.cuh"

// `DEFAULT_METADATA_ADDRESS` of uapi/src/device.rs.
constexpr uint64_t TABLE = 37ul << 41;

__global__ void copy_word(int *word) { word[1] = word[0]; }

__global__ void rewrite(const volatile int *from, volatile int *to) { *to = *from; }

int main() {
    setbuf(stdout, nullptr);
    int *word = device_array<int>(2), *table = (int *)TABLE;
    copy_word<<<1, 1>>>(word);
    rewrite<<<1, 1>>>(table, word);
    printf("read: %s\n", cudaGetErrorName(cudaDeviceSynchronize()));
    rewrite<<<1, 1>>>(word, table);
    printf("write: %s\n", cudaGetErrorName(cudaDeviceSynchronize()));
}
