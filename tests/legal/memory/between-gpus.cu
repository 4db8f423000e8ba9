// Copies of each kind from the first GPU to the last, without peer access. With one GPU, this still
// shows that CUDA takes the calls which gpusafe makes between two.
//
// nvcc: -lcuda

#include <cuda.h>

#include "../../harness.cuh"

constexpr size_t SIZE = 1000;

__global__ void bump(char *bytes) { bytes[threadIdx.x] += 1; }

CUcontext enter(int device) {
    CUcontext context;
    CHECK(cudaSetDevice(device));
    CHECK(cuCtxGetCurrent(&context));
    return context;
}

// The first buffers have guard pages, and later ones from the same place a tag.
char *buffer(int device, int earlier) {
    char *last = nullptr;
    enter(device);
    for (int i = 0; i <= earlier; i++) last = device_noise<char>(SIZE);
    return last;
}

void copy(int other, int earlier) {
    char *from = buffer(0, earlier), *to = buffer(other, earlier), host[SIZE] = "from the host";
    CUcontext target = enter(other), source = enter(0);
    cudaStream_t stream = new_stream();
    auto show = [&](const char *label) {
        finish();
        enter(other);
        bump<<<1, SIZE>>>(to);
        print_digest(label, to, SIZE);
        enter(0);
    };
    CHECK(cudaMemcpy(to + 1, from, SIZE - 1, cudaMemcpyDeviceToDevice));
    show("blocking");
    CHECK(cudaMemcpyAsync(to, from + 2, SIZE - 2, cudaMemcpyDefault, stream));
    show("queued");
    CHECK(cudaMemcpy2DAsync(to, 50, from, 40, 17, 20, cudaMemcpyDefault, stream));
    show("rows");
    CHECK(cudaMemcpyPeerAsync(to + 3, other, from, 0, SIZE - 3, stream));
    show("peer");
    CHECK(cudaMemcpy(to, host, 100, cudaMemcpyHostToDevice));
    show("host");

    CUDA_MEMCPY3D_PEER peer = {};
    peer.srcMemoryType = CU_MEMORYTYPE_HOST, peer.srcHost = host, peer.srcContext = source;
    peer.dstMemoryType = CU_MEMORYTYPE_DEVICE, peer.dstDevice = (CUdeviceptr)to, peer.dstContext = target;
    peer.WidthInBytes = 500, peer.Height = peer.Depth = 1;
    CHECK(cuMemcpy3DPeer(&peer));
    show("peer from the host");

    replay(instantiate(capture([&](cudaStream_t stream) {
        CHECK(cudaMemcpyAsync(to, from, SIZE, cudaMemcpyDefault, stream));
    })));
    show("captured");

    cudaGraph_t graph, child;
    cudaGraphNode_t first, node;
    CHECK(cudaGraphCreate(&graph, 0));
    CHECK(cudaGraphCreate(&child, 0));
    CHECK(cudaGraphAddMemcpyNode1D(&first, child, nullptr, 0, host, from + 5, SIZE - 5, cudaMemcpyDefault));
    enter(other);
    CHECK(cudaGraphAddMemcpyNode1D(&node, child, &first, 1, to, host, SIZE - 5, cudaMemcpyDefault));
    enter(0);
    CHECK(cudaGraphAddChildGraphNode(&node, graph, nullptr, 0, child));
    replay(instantiate(graph));
    show("through pageable memory");
}

int main() {
    int devices;
    CHECK(cudaGetDeviceCount(&devices));
    copy(devices - 1, 0);
    copy(devices - 1, 300);
}
