// A list still links to a node that was freed 1,000 allocations ago.
//
// finding: use-after-free read of 8 bytes in global memory
// at: bug
// says: 8-byte allocation

#include "../bug.cuh"

struct Node {
    Node *next;
};

__global__ void count(const Node *node, int *length) {
    for (; node; ++*length) {
        node = node->next; // <- bug
    }
}

void run(bool bug) {
    Node head = {device_array<Node>(1)};
    Node *list = device_copy(&head, 1);
    if (bug) CHECK(cudaFree(head.next));
    churn(1000, sizeof(Node));
    count<<<1, 1>>>(list, device_array<int>(1));
}
