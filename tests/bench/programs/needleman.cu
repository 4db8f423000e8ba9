// Needleman-Wunsch alignment: a wavefront of tiles, and a wavefront within each tile in shared memory.
// Planted bug: the second sequence lacks its last symbol.
#include "bench.cuh"

constexpr int TILE = 32, MATCH = 5, MISMATCH = -3, GAP = 4;

// One block for each tile on the given anti-diagonal, starting at tile column `first`.
__global__ void align_tiles(const char* down, const char* across, int* score, int pitch, int diagonal, int first) {
    __shared__ int tile[TILE + 1][TILE + 2];
    __shared__ char row_symbols[TILE], col_symbols[TILE];
    int t = threadIdx.x, tile_col = first + blockIdx.x;
    int top = (diagonal - tile_col) * TILE, left = tile_col * TILE;
    int* corner = score + top * pitch + left;
    row_symbols[t] = down[top + t];
    col_symbols[t] = across[left + t];
    if (t == 0) tile[0][0] = corner[0];
    tile[0][t + 1] = corner[t + 1];
    tile[t + 1][0] = corner[(t + 1) * pitch];
    __syncthreads();
    for (int step = 0; step < 2 * TILE - 1; step++) {
        int row = step - t;
        if (row >= 0 && row < TILE) {
            int pair = tile[row][t] + (row_symbols[row] == col_symbols[t] ? MATCH : MISMATCH);
            tile[row + 1][t + 1] = max(pair, max(tile[row][t + 1], tile[row + 1][t]) - GAP);
        }
        __syncthreads();
    }
    for (int row = 1; row <= TILE; row++) corner[row * pitch + t + 1] = tile[row][t + 1];
}

struct GapBorders {
    int pitch;
    __device__ int operator()(size_t i) const {
        int row = i / pitch, col = i % pitch;
        return row == 0 || col == 0 ? -GAP * (row + col) : 0;
    }
};

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const int length = 4096, pitch = length + 1, tiles = length / TILE;
    Array<char> down(length, Between{0, 4, 1}), across(length - run.bug, Between{0, 4, 2});
    Array<int> score(pitch * pitch, GapBorders{pitch});
    run.time(score, [&] {
        for (int diagonal = 0; diagonal < 2 * tiles - 1; diagonal++) {
            int first = std::max(0, diagonal - tiles + 1), last = std::min(diagonal, tiles - 1);
            align_tiles<<<last - first + 1, TILE>>>(down, across, score, pitch, diagonal, first);
        }
    });
}
