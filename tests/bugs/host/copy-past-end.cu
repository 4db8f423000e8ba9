// A copy or memset reaches past the end of a device buffer, by a byte, a row or a plane.
//
// nvcc: -g -lcuda
// each: to-device to-host target source async peer set set-async 2d set-2d 3d set-3d batch-3d word batch-word captured
// finding: out-of-bounds
// at: bug
// says: 1000-byte allocation
// checked: any

#include <cuda.h>

#include "../bug.cuh"

// Each call covers 1,000 bytes of `buffer`, and more if `extra` is 1.
struct Call {
    const char *name;
    cudaError_t (*run)(char *buffer, size_t extra);
};

char host[2000];
char *roomy() { return device_array<char>(2000); }

cudaError_t copy_volume(char *buffer, size_t extra) {
    cudaMemcpy3DParms copy = {};
    copy.srcPtr = make_cudaPitchedPtr(host, 20, 20, 10);
    copy.dstPtr = make_cudaPitchedPtr(buffer, 20, 20, 10);
    copy.extent = make_cudaExtent(20, 10, 5 + extra);
    copy.kind = cudaMemcpyHostToDevice;
    return cudaMemcpy3D(&copy);
}

cudaError_t copy_batch(char *buffer, size_t extra) {
    cudaMemcpy3DBatchOp copy = {};
    copy.src.type = copy.dst.type = cudaMemcpyOperandTypePointer;
    copy.src.op.ptr.ptr = roomy();
    copy.dst.op.ptr.ptr = buffer;
    copy.extent = make_cudaExtent(20, 10, 5 + extra);
    copy.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
    return cudaMemcpy3DBatchAsync(1, &copy, 0, new_stream());
}

cudaError_t write_word(char *buffer, size_t extra) {
    return (cudaError_t)cuStreamWriteValue32(0, (CUdeviceptr)buffer + 996 + 4 * extra, 7, 0);
}

// The barrier has no address, so what is left in that field must not count.
cudaError_t write_words(char *buffer, size_t extra) {
    CUstreamBatchMemOpParams words[2] = {};
    words[0].writeValue.address = (CUdeviceptr)buffer + 1000;
    words[0].operation = CU_STREAM_MEM_OP_BARRIER;
    words[1].writeValue.address = (CUdeviceptr)buffer + 992 + 8 * extra;
    words[1].operation = CU_STREAM_MEM_OP_WRITE_VALUE_64;
    return (cudaError_t)cuStreamBatchMemOp(0, 2, words, 0);
}

cudaError_t set_volume(char *buffer, size_t extra) {
    return cudaMemset3D(make_cudaPitchedPtr(buffer, 20, 20, 10), 0, {20, 10, 5 + extra});
}

cudaError_t set_in_graph(char *buffer, size_t extra) {
    auto work = [&](cudaStream_t stream) {
        CHECK(cudaMemsetAsync(buffer, 0, 1000 + extra, stream));
    };
    return cudaGraphLaunch(instantiate(capture(work)), 0);
}

#define CALL(name, ...) {name, [](char *buffer, size_t extra) { return __VA_ARGS__; }}

const Call CALLS[] = {
    CALL("to-device", cudaMemcpy(buffer, host, 1000 + extra, cudaMemcpyHostToDevice)),
    CALL("to-host", cudaMemcpy(host, buffer, 1000 + extra, cudaMemcpyDeviceToHost)),
    CALL("target", cudaMemcpy(buffer + extra, roomy(), 1000, cudaMemcpyDeviceToDevice)),
    CALL("source", cudaMemcpy(roomy(), buffer + extra, 1000, cudaMemcpyDefault)),
    CALL("async", cudaMemcpyAsync(buffer, host, 1000 + extra, cudaMemcpyDefault, new_stream())),
    CALL("peer", cudaMemcpyPeer(buffer, 0, roomy(), 0, 1000 + extra)),
    CALL("set", cudaMemset(buffer, 0, 1000 + extra)),
    CALL("set-async", cudaMemsetAsync(buffer + 999, 0, 1 + extra, new_stream())),
    CALL("2d", cudaMemcpy2D(buffer, 100, host, 60, 60, 10 + extra, cudaMemcpyHostToDevice)),
    CALL("set-2d", cudaMemset2D(buffer, 100, 0, 60, 10 + extra)),
    {"3d", copy_volume},
    {"set-3d", set_volume},
    {"batch-3d", copy_batch},
    {"word", write_word},
    {"batch-word", write_words},
    {"captured", set_in_graph},
};

void run(bool bug) {
    CHECK(chosen(CALLS).run(device_array<char>(1000), bug)); // <- bug
}
