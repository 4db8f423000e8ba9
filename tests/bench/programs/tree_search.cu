// Pointer chasing: look-ups in a binary search tree whose nodes are scattered over a pool.
// Planted bug: the root still points to a child that was freed.
#include "bench.cuh"

struct Node {
    int key, value;
    const Node* left;
    const Node* right;
};

__global__ void look_up(const Node* root, const int* keys, int* values, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    int key = keys[i];
    const Node* node = root;
    while (node && node->key != key) node = key < node->key ? node->left : node->right;
    values[i] = node ? node->value : -1;
}

constexpr uint32_t DEPTH = 21, SLOTS = 1 << DEPTH, SCATTER = 0x9e3779b1, GATHER = 0x0e8b2f51;
static_assert(SCATTER * GATHER == 1, "the two must undo each other");

// Nodes are numbered as in a binary heap, from 1.
__host__ __device__ uint32_t slot_of(uint32_t number) { return number * SCATTER % SLOTS; }

struct BalancedTree {
    const Node* pool;
    __device__ Node operator()(uint32_t slot) const {
        uint32_t number = slot * GATHER % SLOTS;
        if (number == 0) return {};
        int level = 31 - __clz(number), key = (2 * (number - (1 << level)) + 1) << (DEPTH - 1 - level);
        if (level == DEPTH - 1) return {key, int(slot), nullptr, nullptr};
        return {key, int(slot), pool + slot_of(2 * number), pool + slot_of(2 * number + 1)};
    }
};

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const int count = 4'000'000;
    Array<Node> pool(SLOTS);
    pool.fill(BalancedTree{pool});
    Array<int> keys(count, Between{0, SLOTS, 1}), values(count);
    if (run.bug) {
        Node root = pool.get(slot_of(1));
        Array<Node> child(1);
        child.set(0, pool.get(slot_of(2)));
        root.left = child;
        pool.set(slot_of(1), root);
    }
    run.time(values, [&] { look_up<<<blocks(count, 256), 256>>>(pool + slot_of(1), keys, values, count); });
}
