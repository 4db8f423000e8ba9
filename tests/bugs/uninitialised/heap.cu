// A kernel reads a field that the kernel which allocated the node has not set.
//
// flags: --uninitialised
// finding: uninitialised-read of 4 bytes in heap memory
// at: bug
// says: 16-byte allocation
// without-ptx: missed: blocks that machine code allocates are not filled

#include "../bug.cuh"

struct Node {
    Node *next;
    int key, weight;
};

__global__ void make(Node **list, bool weighs) {
    Node *node = *list = (Node *)malloc(sizeof(Node));
    node->next = nullptr;
    node->key = 1;
    if (weighs) node->weight = 2;
}

__global__ void weigh(Node **list, int *total) {
    *total = (*list)->weight; // <- bug
}

void run(bool bug) {
    Node **list = device_array<Node *>(1);
    make<<<1, 1>>>(list, !bug);
    weigh<<<1, 1>>>(list, device_array<int>(1));
}
