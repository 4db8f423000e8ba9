// A function in another translation unit leaves a pointer to its own array behind. The kernel that
// uses it also launches a child, so CUDA's device runtime is linked in.
//
// nvcc: -rdc=true
// with: use-after-return-across-units.part.cu
// finding: use-after-return read of 4 bytes in local memory
// at: bug
// without-ptx: finding: out-of-bounds read of 4 bytes in local memory
// without-ptx: says: below the stack pointer
// without-ptx: checked: some

#include "../bug.cuh"

__device__ void open_table(const int **table, const int *lasting);

__global__ void add_one(int *out) { *out += 1; }

__global__ void look_up(const int *lasting, int *out) {
    const int *table;
    int device;
    open_table(&table, lasting);
    cudaGetDevice(&device);
    *out = table[*out] + device; // <- bug
    add_one<<<1, 1>>>(out);
}

void run(bool bug) { look_up<<<1, 1>>>(bug ? nullptr : device_array<int>(4), device_array<int>(1)); }
