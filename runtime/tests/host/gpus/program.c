// Correct uses of two GPUs. Each argument is a step, which prints what it sees.

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "api.h"

// The driver's functions are called without prototypes, so sizes and handles are passed as 64 bits.
#define CUDA(name, ...) ({ int name(); name(__VA_ARGS__); })
#define MUST(...) must(CUDA(__VA_ARGS__), #__VA_ARGS__)
#define NONE ((size_t)0)
#define ONE ((size_t)1)
#define SIZE ((size_t)1000)

static void must(int status, const char *call) {
    if (status) printf("%s gave %d\n", call, status), fflush(stdout), _exit(1);
}

static Context on(int device) {
    Context context;
    MUST(cuDevicePrimaryCtxRetain, &context, device);
    MUST(cuCtxSetCurrent, context);
    return context;
}

static Stream new_stream(void) {
    Stream stream;
    MUST(cuStreamCreate, &stream, 1);
    return stream;
}

// How buffers are made. gpusafe gives the first ones guard pages, and after many others a tag to all but
// the first from each place.
static int is_pooled, is_crowded;

static Address buffer(int device, int salt) {
    Address address;
    char bytes[SIZE];
    on(device);
    for (int i = 0; i <= is_crowded; i++) is_pooled ? MUST(cuMemAllocAsync, &address, SIZE, NULL) : MUST(cuMemAlloc_v2, &address, SIZE);
    for (size_t i = 0; i < SIZE; i++) bytes[i] = i * salt;
    MUST(cuMemcpy, address, bytes, SIZE);
    return address;
}

static void crowd(void) {
    for (int i = 0; i < 300; i++) buffer(i % 2, 0);
    is_crowded = 1;
}

static void show(const char *label, Address address, int device) {
    uint8_t bytes[SIZE];
    unsigned hash = 0;
    on(device);
    MUST(cuMemcpy, bytes, address, SIZE);
    for (size_t i = 0; i < SIZE; i++) hash = hash * 31 + bytes[i];
    printf("%s %08x\n", label, hash);
}

static Copy box(Address to, Address from) {
    Side source = {3, 1, 1, .type = DEVICE, .device = from, .pitch = 40, .height = 6};
    return (Copy){source, {1, 2, 0, .type = UNIFIED, .device = to, .pitch = 50, .height = 7}, 17, 4, 2};
}

static void replay(Graph graph) {
    Graph executable;
    MUST(cuGraphInstantiateWithFlags, &executable, graph, NONE);
    MUST(cuGraphDestroy, graph);
    MUST(cuGraphLaunch, executable, NULL);
    MUST(cuGraphExecDestroy, executable);
}

#define ON(name) if (!strcmp(step, name))

// Copies from GPU 0 to GPU 1 in the way that `step` names, with `device` current.
static void copy(const char *step, int device) {
    Address from = buffer(0, 7), to = buffer(1, 0), old = buffer(1, 1), old_source = buffer(0, 1);
    Context source = on(0), target = on(1), context = on(device);
    Stream stream = new_stream();
    Copy2d rows = {{3, 1, DEVICE, .device = from, .pitch = 40}, {1, 2, DEVICE, .device = to, .pitch = 50}, 17, 9};
    Copy shape = box(to, from), earlier = box(old, old_source);
    char text[] = "from the host";
    Graph graph, executable;
    Node node;
    ON("linear") MUST(cuMemcpy, to + 1, from + 2, SIZE - 2), MUST(cuMemcpyDtoD_v2, to, from + 9, ONE);
    // As PyTorch's `to` does where there is no peer access.
    ON("async") MUST(cuMemcpyDtoDAsync_v2, to, from, SIZE, stream);
    ON("peer") MUST(cuMemcpyPeerAsync, to, target, from, source, SIZE, stream);
    ON("host") MUST(cuMemcpyHtoD_v2, to + 5, text, sizeof text), MUST(cuMemcpyAsync, text, from + 1, 4 * ONE, stream), puts(text);
    ON("within") MUST(cuMemcpyAsync, to, old, SIZE, stream);
    ON("2d") MUST(cuMemcpy2D_v2, &rows), rows.to.x = 20, MUST(cuMemcpy2DAsync_v2, &rows, stream);
    ON("3d") MUST(cuMemcpy3D_v2, &shape), shape.to.x = 20, MUST(cuMemcpy3DAsync_v2, &shape, stream);
    ON("batch") {
        Address targets[] = {to, to + 100, to + 200}, sources[] = {from, old, (Address)text};
        size_t sizes[] = {90, 80, sizeof text};
        BatchCopy one = {{1, from, 40, 6}, {1, to + 300, 50, 7}, 17, 4, 2, 1};
        MUST(cuMemcpyBatchAsync_v2, targets, sources, sizes, 3 * ONE, NULL, NULL, NONE, stream);
        MUST(cuMemcpy3DBatchAsync_v2, ONE, &one, NONE, stream);
    }
    ON("attributes") {
        // Its source must be read before the call returns.
        int attributes[6] = {2};
        BatchCopy one = {{1, from, 40, 6}, {1, to + 300, 50, 7}, 17, 4, 2, 1};
        MUST(cuMemcpyWithAttributesAsync, to, from + 1, 90 * ONE, attributes, stream);
        MUST(cuMemcpy3DWithAttributesAsync, &one, NONE, stream);
    }
    ON("recaptured") {
        MUST(cuGraphCreate, &graph, 0), MUST(cuStreamBeginRecaptureToGraph, stream, 0, graph, NULL, NULL);
        MUST(cuMemcpyAsync, to, from, SIZE, stream), MUST(cuStreamEndCapture, stream, &graph), replay(graph);
    }
    ON("captured") {
        MUST(cuStreamBeginCapture_v2, stream, 0);
        MUST(cuMemcpyAsync, to, from + 1, SIZE - 1, stream), MUST(cuMemcpy3DAsync_v2, &shape, stream);
        MUST(cuStreamEndCapture, stream, &graph);
        replay(graph);
    }
    ON("forked") {
        Stream side;
        MUST(cuStreamCreate, &side, 1), MUST(cuStreamBeginCapture_v2, stream, 0), MUST(cuStreamWaitEvent, side, stream, 0);
        MUST(cuMemcpyAsync, to, from, SIZE, side), MUST(cuStreamDestroy_v2, side);
        MUST(cuStreamEndCapture, stream, &graph), replay(graph);
    }
    ON("node") MUST(cuGraphCreate, &graph, 0), MUST(cuGraphAddMemcpyNode, &node, graph, NULL, NONE, &shape, context), replay(graph);
    ON("any-node") {
        CopyNodeParams params = {MEMCPY_NODE, .context = context, .copy = shape};
        MUST(cuGraphCreate, &graph, 0), MUST(cuGraphAddNode_v2, &node, graph, NULL, NULL, NONE, &params), replay(graph);
    }
    ON("newest-node") {
        CopyNodeParams params = {MEMCPY_NODE, .context = context, .copy = shape};
        MUST(cuGraphCreate, &graph, 0), MUST(cuGraphAddNode_v3, &node, graph, NULL, NULL, NONE, &params), replay(graph);
    }
    ON("updated-node") {
        MUST(cuGraphCreate, &graph, 0), MUST(cuGraphAddMemcpyNode, &node, graph, NULL, NONE, &earlier, context);
        MUST(cuGraphInstantiateWithFlags, &executable, graph, NONE);
        MUST(cuGraphExecMemcpyNodeSetParams, executable, node, &shape, context), MUST(cuGraphLaunch, executable, NULL);
    }
    ON("kept-node") {
        MUST(cuGraphCreate, &graph, 0), MUST(cuGraphAddMemcpyNode, &node, graph, NULL, NONE, &shape, context);
        MUST(cuGraphInstantiateWithFlags, &executable, graph, NONE), MUST(cuGraphDestroy, graph), MUST(cuGraphLaunch, executable, NULL);
    }
    ON("memset") MUST(cuMemsetD8_v2, to + 1, 5, SIZE - 1);
    ON("memset-node") {
        Memset set = {to, 0, 5, 1, SIZE, 1};
        MUST(cuGraphCreate, &graph, 0), MUST(cuGraphAddMemsetNode, &node, graph, NULL, NONE, &set, context), replay(graph);
    }
    show(step, to, 1);
}

// What a kernel on GPU 1 reads from GPU 0, as access comes and goes.
static void access_of_kernels(void) {
    Address before = buffer(0, 3);
    Context owner = on(0);
    on(1), printf("%d", driver_load(before + 1));
    MUST(cuCtxEnablePeerAccess, owner, 0);
    Address after = buffer(0, 5);
    on(1), printf(" %d %d", driver_load(before + 1), driver_load(after + 1));
    // As NCCL does for each channel.
    printf(" %d", CUDA(cuCtxEnablePeerAccess, owner, 0));
    MUST(cuCtxDisablePeerAccess, owner);
    printf(" %d %d", driver_load(before + 1), driver_load(after + 1));
    MUST(cuCtxEnablePeerAccess, owner, 0);
    printf(" %d\n", driver_load(after + 1));
}

// A graph's copy, which needs no peer access, outlives that.
static void graph_outlives_access(void) {
    Address from = buffer(0, 7), to = buffer(1, 0);
    Context owner = on(0), context = on(1);
    Copy shape = box(to, from);
    Graph graph;
    Node node;
    MUST(cuCtxEnablePeerAccess, owner, 0);
    MUST(cuGraphCreate, &graph, 0), MUST(cuGraphAddMemcpyNode, &node, graph, NULL, NONE, &shape, context);
    MUST(cuCtxDisablePeerAccess, owner);
    replay(graph), show("graph", to, 1);
}

// A pool's access is set before its GPU is used, and does not end with that of the context.
static void access_to_pool(void) {
    Context pool;
    on(1);
    MUST(cuDeviceGetDefaultMemPool, &pool, 0), MUST(cuMemPoolSetAccess, pool, &(Access){1, 1, 3}, ONE);
    is_pooled = 1;
    Address address = buffer(0, 3);
    Context owner = on(0);
    on(1), printf("%d", driver_load(address + 1));
    MUST(cuCtxEnablePeerAccess, owner, 0), MUST(cuCtxDisablePeerAccess, owner);
    printf(" %d\n", driver_load(address + 1));
}

static void launch(void) {
    void *library, *kernel;
    MUST(cuLibraryLoadData, &library, "", NULL, NULL, 0, NULL, NULL, 0), MUST(cuLibraryGetKernel, &kernel, library, "kernel");
    MUST(cuLaunchKernel, kernel, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL);
}

static void *wait_for_second(void *unused) { return on(1), launch(), MUST(cuCtxSynchronize), NULL; }

// As in a collective: a kernel on GPU 1 runs until this thread has got on, and another thread waits for it.
static void free_beside_kernel(int with_peers, int runs_out) {
    Address pinned[2], shared = buffer(0, 3);
    Context owner = on(0);
    pthread_t other;
    on(1);
    if (with_peers) MUST(cuCtxEnablePeerAccess, owner, 0);
    // Together these fill gpusafe's quarantine.
    for (int i = 0; i < 2; i++) MUST(cuMemHostAlloc, &pinned[i], ONE << 22, 0), MUST(cuMemFreeHost, pinned[i]);
    driver_set_busy(1, 1);
    pthread_create(&other, NULL, wait_for_second, NULL);
    while (!driver_waiters()) usleep(100);
    for (int i = 0; i < 300; i++) MUST(cuMemFree_v2, buffer(0, 1));
    MUST(cuMemFree_v2, shared);
    if (runs_out) printf("%d ", CUDA(cuMemAlloc_v2, pinned, CAPACITY + ONE));
    on(1), printf("%d", driver_load(shared + 1));
    driver_set_busy(1, 0);
    pthread_join(other, NULL);
    printf(" %d\n", driver_load(shared + 1));
}

static void *churn(void *argument) {
    int device = (intptr_t)argument;
    for (int round = 1; round < 200; round++) {
        Address from = buffer(device, round), to = buffer(!device, 0);
        on(device), MUST(cuMemcpy, to, from, SIZE);
        on(!device), must(driver_load(to + 1) != round, "the copy");
        MUST(cuMemFree_v2, from), MUST(cuMemFree_v2, to);
    }
    return NULL;
}

static void two_threads(void) {
    pthread_t other;
    pthread_create(&other, NULL, churn, (void *)1);
    churn(0), pthread_join(other, NULL);
}

// Two processes, of which each has a GPU and opens the other's buffer, as NCCL does without `cuMem`.
// With `both`, the second opens it on each GPU, and closes the first of those.
static void ranks(int both, int is_tagged) {
    int up[2], down[2], status;
    pipe(up), pipe(down);
    int rank = fork() == 0, in = rank ? down[0] : up[0], out = rank ? up[1] : down[1];
    close(rank ? down[1] : up[1]);
    MUST(cuInit, 0);
    if (is_tagged) crowd();
    Address probe = buffer(rank, 0), own = buffer(rank, 3 + rank), theirs, first;
    IpcHandle handle;
    MUST(cuIpcGetMemHandle, &handle, probe), MUST(cuMemFree_v2, probe);
    MUST(cuIpcGetMemHandle, &handle, own);
    write(out, &handle, sizeof handle), read(in, &handle, sizeof handle);
    if (both) on(!rank), MUST(cuIpcOpenMemHandle_v2, &first, handle, 1), on(rank);
    status = CUDA(cuIpcOpenMemHandle_v2, &theirs, handle, 1);
    if (both) on(!rank), MUST(cuIpcCloseMemHandle, first), MUST(cuDevicePrimaryCtxReset_v2, !rank), on(rank);
    if (!status) MUST(cuMemcpy, theirs + 500, own + 1, 100 * ONE), must(driver_load(theirs + 1) != 4 - rank, "the load");
    if (!status) MUST(cuIpcCloseMemHandle, theirs);
    write(out, "", 1), read(in, &handle, 1);
    if (!rank) wait(NULL);
    printf("%d ", status), show("rank", own, rank);
    if (rank) fflush(stdout), _exit(0);
}

// Gives a handle to a process that gpusafe is not in.
static void export_to_stranger(char *self) {
    IpcHandle handle;
    int ends[2];
    MUST(cuIpcGetMemHandle, &handle, buffer(0, 3));
    pipe(ends), write(ends[1], &handle, sizeof handle), dup2(ends[0], 0);
    unsetenv("LD_PRELOAD");
    if (fork() == 0) execl(self, self, "import", NULL);
    wait(NULL);
}

static void import(void) {
    IpcHandle handle;
    Address address;
    on(0), read(0, &handle, sizeof handle);
    printf("%d\n", CUDA(cuIpcOpenMemHandle_v2, &address, handle, 1));
}

int main(int argc, char **argv) {
    char *self = *argv;
    // A deadlock ends in a signal.
    alarm(60);
    for (char *step; (step = *++argv);) {
        ON("ranks") ranks(0, 0);
        ON("tagged-ranks") ranks(0, 1);
        ON("ranks-on-both") ranks(1, 0);
        MUST(cuInit, 0);
        ON("pooled") is_pooled = 1;
        ON("crowded") crowd();
        ON("copy") copy(argv[1], 0), copy(argv[1], 1), argv++;
        ON("freed-in-stream") is_pooled = 1, MUST(cuMemFreeAsync, buffer(0, 1), NULL), printf("%d\n", CUDA(cuCtxSynchronize));
        ON("access") access_of_kernels();
        ON("graph-access") graph_outlives_access();
        ON("pool-access") access_to_pool();
        ON("free") free_beside_kernel(0, 0);
        ON("free-shared") free_beside_kernel(1, 0);
        ON("run-out") free_beside_kernel(1, 1);
        ON("threads") two_threads();
        ON("export") export_to_stranger(self);
        ON("import") import();
        ON("launch") for (int i = 0; i < 10; i++) on(0), launch();
        ON("launch-unseen") on(0), MUST(cuLaunchKernel, self, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL);
        ON("decompress") MUST(cuMemBatchDecompressAsync, (Address[8]){[3] = buffer(0, 1)}, ONE, 0, NULL, NULL);
        ON("count-user-objects") printf("%d\n", driver_user_objects());
    }
    return 3;
}
