// A recursion that takes most of the default stack, so that larger frames would overflow it.

#include "../../harness.cuh"

struct Node {
    const Node *next;
    int value;
};

// 27 frames of 32 bytes, in a stack of 1,024.
__device__ __noinline__ int fold(const Node *node) {
    return node ? fold(node->next) % 1000 * 31 + node->value : 0;
}

__global__ void fold_list(const Node *list, int *out) { *out = fold(list); }

int main() {
    Node *list = nullptr;
    for (int i = 0; i < 26; i++) {
        Node node = {list, i};
        list = device_copy(&node, 1);
    }
    int *out = device_array<int>(1);
    fold_list<<<1, 1>>>(list, out);
    printf("%d\n", read_back(out));
}
