// A list whose nodes hold the xor of their neighbours' addresses, walked in both directions.

#include "../../harness.cuh"

struct Node {
    uintptr_t link;
    int value;
};

__global__ void walk(const Node *node, unsigned *hash) {
    for (uintptr_t previous = 0; node;) {
        *hash = *hash * 31 + node->value;
        const Node *next = (const Node *)(previous ^ node->link);
        previous = uintptr_t(node);
        node = next;
    }
}

int main() {
    Node *nodes[22] = {};
    for (int i = 1; i <= 20; i++) nodes[i] = device_array<Node>(1);
    for (int i = 1; i <= 20; i++) {
        Node node = {uintptr_t(nodes[i - 1]) ^ uintptr_t(nodes[i + 1]), i};
        CHECK(cudaMemcpy(nodes[i], &node, sizeof node, cudaMemcpyHostToDevice));
    }
    unsigned *hash = device_array<unsigned>(1);
    walk<<<1, 1>>>(nodes[1], hash);
    walk<<<1, 1>>>(nodes[20], hash);
    printf("%u\n", read_back(hash));
}
