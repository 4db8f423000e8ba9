// A database join: build an open-addressing table of row numbers, then probe it and fetch a column.
// Planted bug: the fetched column was freed before the probe.
#include "bench.cuh"

constexpr int EMPTY = -1;

struct Table {
    int* rows;
    uint32_t mask;
    __device__ uint32_t home(uint32_t key) const { return (key * 0x85ebca6bu >> 7) & mask; }
};

__global__ void build(Table table, const uint32_t* keys, int count) {
    int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= count) return;
    uint32_t slot = table.home(keys[row]);
    while (atomicCAS(&table.rows[slot], EMPTY, row) != EMPTY) slot = (slot + 1) & table.mask;
}

// Keys are unique, so the order of insertion does not show.
__global__ void probe(Table table, const uint32_t* keys, const float* prices, const uint32_t* wanted, float* out, int count) {
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        uint32_t key = wanted[i], slot = table.home(key);
        int row;
        while ((row = table.rows[slot]) != EMPTY && keys[row] != key) slot = (slot + 1) & table.mask;
        out[i] = row == EMPTY ? 0.0f : prices[row];
    }
}

struct UniqueKeys {
    __device__ uint32_t operator()(size_t row) const { return 2 * row + bench::noise(1, row) % 2; }
};

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const int rows = 2'000'000, probes = 12'000'000, capacity = 1 << 22;
    Array<uint32_t> keys(rows, UniqueKeys{}), wanted(probes, Between{0, 2 * rows, 2});
    Array<float> prices(rows, Uniform{3}), out(probes);
    Array<int> slots(capacity);
    const Table table{slots, capacity - 1};
    const float* column = prices;
    if (run.bug) prices.release();
    run.time(out, [&] { slots.set_bytes(0xff); }, [&] {
        build<<<blocks(rows, 256), 256>>>(table, keys, rows);
        probe<<<2048, 256>>>(table, keys, column, wanted, out, probes);
    });
}
