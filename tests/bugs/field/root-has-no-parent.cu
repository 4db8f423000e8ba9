// A tree's root has the parent -1, which is used as an index into stream-ordered memory.
// After NVIDIA/warp#1507.
//
// finding: out-of-bounds read of 4 bytes in global memory
// at: bug
// says: at depth_of
// says: 4 bytes before a 16-byte allocation

#include "../bug.cuh"

struct Node {
    int left, right, key, depth;
};

__global__ void depth_of(const int *parent, const Node *tree, int *depth) {
    *depth = tree[*parent].depth + 1; // <- bug
}

void run(bool bug) {
    Node *tree;
    int parent = bug ? -1 : 0;
    CHECK(cudaMallocAsync(&tree, sizeof(Node), 0));
    depth_of<<<1, 1>>>(device_copy(&parent, 1), tree, device_array<int>(1));
}
