// The part of a stand-in for libcuda that has several GPUs, whose memory holds data. The rest comes from
// ../driver.c, which it is linked to. GPUS lists their kinds, as in `90,86`. With PEERS, those of one kind
// can be peers. With UNMAPPED, they have registered memory at other addresses than the host, as under WSL.
//
// Work is done at once. These are the rules that it keeps:
//
// - A kernel reaches another GPU's `cuMemAlloc` memory if peer access is enabled. A copy always does.
// - Both reach mapped memory only if `cuMemSetAccess` has let their GPU in, and pools likewise for kernels.
// - A peer copy reaches each side through that side's context. It cannot be captured.
// - Asking for the id of a stream that is being captured invalidates that capture.
// - Only `cuMemAlloc` memory has IPC handles, and a GPU opens one if it can be a peer of the memory's.
// - GPUs of kind 99 decompress, in mapped memory only if that was created for it.
// - A free waits for its GPU, and that of pinned memory for all.

#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "api.h"

#define MAX_GPUS 4
#define MAX_REGIONS 8192
#define MAX_NODES 16
#define CONTEXT(device) (0x100 + (device))
#define GPU(context) ((int)(context) - 0x100)
#define NEW(type, ...) memcpy(malloc(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type))
#define TRY(call) do { int status = (call); if (status) return status; } while (0)
#define SUCCEEDS(name) int name() { return 0; }

// Devices and contexts

static __thread Context stack[16];
static __thread int depth;
static _Atomic int busy[MAX_GPUS], waiters, failure, enabled[MAX_GPUS][MAX_GPUS];

static int current(void) { return GPU(stack[depth]); }
static int gpu_count(void) { return (strlen(getenv("GPUS")) + 1) / 3; }
static int kind(int device) { return atoi(getenv("GPUS") + 3 * device); }
static int can_reach(int peer, int owner) { return peer == owner || (getenv("PEERS") && kind(peer) == kind(owner)); }

static int wait_for(int device) {
    if (!busy[device]) return 0;
    for (waiters++; busy[device];) usleep(100);
    return waiters--, 0;
}

void driver_set_busy(int device, int is_busy) { busy[device] = is_busy; }
int driver_waiters(void) { return waiters; }

int cuDeviceGetCount(int *out) { return *out = gpu_count(), 0; }
int cuDeviceGetUuid_v2(char *out, int device) { return memset(out, device, 16), 0; }
int cuDeviceCanAccessPeer(int *out, int peer, int owner) { return *out = peer != owner && can_reach(peer, owner), 0; }
int cuDevicePrimaryCtxRetain(Context *out, int device) { return *out = CONTEXT(device), 0; }
int cuCtxSetCurrent(Context context) { return stack[depth] = context, 0; }
int cuCtxGetCurrent(Context *out) { return *out = stack[depth], 0; }
int cuCtxPushCurrent_v2(Context context) { return stack[++depth] = context, 0; }
int cuCtxPopCurrent_v2(Context *out) { return *out = stack[depth--], 0; }
int cuCtxGetDevice(int *out) { return *out = current(), stack[depth] ? 0 : INVALID_CONTEXT; }
int cuCtxSynchronize(void) { return wait_for(current()), failure; }

int cuDeviceGetAttribute(int *out, int attribute, int device) {
    enum { TEXTURE_ALIGNMENT = 14, MAJOR = 75, MINOR = 76, HOST_POINTERS = 91, DECOMPRESS = 136 };
    if (attribute == DECOMPRESS) return *out = kind(device) == 99, 0;
    int values[] = {[TEXTURE_ALIGNMENT] = 512, [MAJOR] = kind(device) / 10, [MINOR] = kind(device) % 10, [HOST_POINTERS] = !getenv("UNMAPPED")};
    return *out = attribute <= HOST_POINTERS ? values[attribute] : 0, 0;
}

int cuCtxEnablePeerAccess(Context owner) {
    if (!can_reach(current(), GPU(owner))) return PEER_ACCESS_UNSUPPORTED;
    return enabled[GPU(owner)][current()] ? ALREADY_ENABLED : (enabled[GPU(owner)][current()] = 1, 0);
}

int cuCtxDisablePeerAccess(Context owner) {
    return enabled[GPU(owner)][current()] ? enabled[GPU(owner)][current()] = 0 : NOT_ENABLED;
}

// Streams and events

struct Stream { int device, is_urgent; Graph capture; };

static struct Stream defaults[MAX_GPUS] = {{0}, {1}, {2}, {3}};

static Graph invalidated;

static Stream real(Stream stream) { return (uintptr_t)stream <= 2 ? &defaults[current()] : stream; }

int cuStreamCreate(Stream *out) { return *out = NEW(struct Stream, current()), 0; }
int cuStreamCreateWithPriority(Stream *out) { return *out = NEW(struct Stream, current(), 1), 0; }
int cuStreamGetCtx(Stream stream, Context *out) { return *out = CONTEXT(real(stream)->device), 0; }
int cuStreamGetId(Stream stream, Stream *out) { return real(stream)->capture ? invalidated = real(stream)->capture, CAPTURE_UNSUPPORTED : (*out = real(stream), 0); }
int cuStreamDestroy_v2(Stream stream) { return 0; }
int cuStreamQuery(Stream stream) { return busy[real(stream)->device] ? NOT_READY : 0; }
int cuStreamSynchronize(Stream stream) { return real(stream)->is_urgent ? 0 : wait_for(real(stream)->device); }
int cuStreamIsCapturing(Stream stream, int *out) { return *out = real(stream)->capture != NULL, 0; }
int cuEventCreate(int **out) { return *out = NEW(int, current()), 0; }
int cuEventRecord(int *event, Stream stream) { return *event == real(stream)->device ? 0 : INVALID_VALUE; }
int cuEventQuery(int *event) { return busy[*event] ? NOT_READY : 0; }

// Memory. A physical allocation is a file, whose last byte names its GPU.

typedef struct {
    Address start;
    size_t size;
    char *bytes;
    int file, device;
    enum { UNUSED, ALLOCATED, POOLED, MAPPED, OPENED, PINNED } kind;
    // A bit for each GPU that has been let in.
    unsigned access;
} Region;

static Region regions[MAX_REGIONS];
static pthread_mutex_t regions_lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic unsigned pool_access[MAX_GPUS];
// By file.
static _Atomic char decompresses[MAX_REGIONS];

static int new_file(size_t size, char device) {
    int file = memfd_create("gpu", 0);
    pwrite(file, &device, 1, size);
    return file;
}

static size_t file_size(int file) {
    struct stat status;
    return fstat(file, &status), status.st_size - 1;
}

static int file_device(int file) {
    char device;
    return pread(file, &device, 1, file_size(file)), device;
}

// Without a `start`, the region lies where the host can reach it too.
static Address add_region(Address start, int file, int kind) {
    size_t size = file_size(file);
    char *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    Region *region = regions;
    pthread_mutex_lock(&regions_lock);
    while (region->kind) region++;
    *region = (Region){start ? start : (Address)bytes, size, bytes, file, file_device(file), kind};
    pthread_mutex_unlock(&regions_lock);
    return region->start;
}

static Region *find(Address address) {
    Region *region = regions, *end = regions + MAX_REGIONS;
    pthread_mutex_lock(&regions_lock);
    while (region < end && (!region->kind || address - region->start >= region->size)) region++;
    pthread_mutex_unlock(&regions_lock);
    return region < end ? region : NULL;
}

static int remove_region(Address start) {
    Region *region = find(start);
    if (!region || region->start != start) return INVALID_VALUE;
    Region old = *region;
    // First, since another thread may be given its addresses right after.
    pthread_mutex_lock(&regions_lock);
    region->kind = UNUSED;
    pthread_mutex_unlock(&regions_lock);
    if (old.kind != MAPPED) close(old.file);
    return munmap(old.bytes, old.size);
}

int driver_load(Address address) {
    Region *region = find(address);
    if (!region) return -ILLEGAL_ADDRESS;
    int owner = region->device, is_own = owner == current();
    int reaches = region->kind == ALLOCATED ? is_own || enabled[owner][current()]
                : region->kind == POOLED    ? is_own || pool_access[owner] >> current() & 1
                                            : region->kind == PINNED || region->access >> current() & 1;
    return reaches ? (uint8_t)region->bytes[address - region->start] : -ILLEGAL_ADDRESS;
}

int cuMemAlloc_v2(Address *out, size_t size) {
    return size > CAPACITY ? OUT_OF_MEMORY : (*out = add_region(0, new_file(size, current()), ALLOCATED), 0);
}

int cuMemFree_v2(Address address) { return find(address) ? wait_for(find(address)->device), remove_region(address) : INVALID_VALUE; }
int cuMemHostAlloc(Address *out, size_t size) { return *out = add_region(0, new_file(size, 0), PINNED), 0; }

int cuMemFreeHost(Address address) {
    for (int device = 0; device < MAX_GPUS; device++) wait_for(device);
    return remove_region(address);
}

// A pool's handle is that of its context.
int cuDeviceGetDefaultMemPool(Context *out, int device) { return *out = CONTEXT(device), 0; }
int cuDeviceGetMemPool(Context *out, int device) { return *out = CONTEXT(device), 0; }
int cuMemPoolSetAccess(Context pool, const Access *access) { return pool_access[GPU(pool)] |= 1 << access->device, 0; }
int cuMemFreeAsync(Address address) { return remove_region(address); }

int cuMemAllocAsync(Address *out, size_t size, Stream stream) {
    return *out = add_region(0, new_file(size, real(stream)->device), POOLED), 0;
}

int cuMemCreate(uint64_t *out, size_t size, const int *properties) {
    if (size > CAPACITY) return OUT_OF_MEMORY;
    *out = new_file(size, properties[3]);
    return decompresses[*out] = properties[6] >> 16 & 2, 0;
}

// The parameters begin with two sizes, and then have three pointers.
int cuMemBatchDecompressAsync(const Address *parameters) {
    Region *region = find(parameters[3]);
    return kind(current()) == 99 && (region->kind == ALLOCATED || decompresses[region->file]) ? 0 : INVALID_VALUE;
}

int cuMemRelease(uint64_t handle) { return close(handle); }
int cuMemMap(Address start, size_t size, size_t offset, uint64_t handle) { return add_region(start, handle, MAPPED), 0; }
int cuMemUnmap(Address start) { return remove_region(start); }
int cuMemExportToShareableHandle(int *out, uint64_t handle) { return *out = dup(handle), 0; }
int cuMemImportFromShareableHandle(uint64_t *out, uint64_t file) { return *out = dup(file), 0; }

int cuMemSetAccess(Address start, size_t size, const Access *access) {
    Region *region = find(start);
    if (!region || region->kind != MAPPED) return INVALID_VALUE;
    if (!can_reach(access->device, region->device)) return INVALID_DEVICE;
    region->access = (region->access & ~(1 << access->device)) | (access->flags != 0) << access->device;
    return 0;
}

int cuPointerGetAttribute(int *out, int attribute, Address address) {
    enum { MEMORY_TYPE = 2, ORDINAL = 9 };
    Region *region = find(address);
    if (!region || (attribute != MEMORY_TYPE && attribute != ORDINAL)) return INVALID_VALUE;
    return *out = attribute == ORDINAL ? region->device : region->kind == PINNED ? HOST : DEVICE, 0;
}

int cuIpcGetMemHandle(IpcHandle *out, Address address) {
    Region *region = find(address);
    if (!region || region->kind != ALLOCATED) return INVALID_VALUE;
    return sprintf(out->bytes, "/proc/%d/fd/%d", getpid(), region->file), 0;
}

int cuIpcOpenMemHandle_v2(Address *out, IpcHandle handle) {
    int file = strncmp(handle.bytes, "/proc/", 6) ? -1 : open(handle.bytes, O_RDWR);
    if (file < 0) return INVALID_VALUE;
    if (!can_reach(current(), file_device(file))) return close(file), PEER_ACCESS_UNSUPPORTED;
    return find(*out = add_region(0, file, OPENED))->access = 1 << current(), 0;
}

int cuIpcCloseMemHandle(Address address) { return remove_region(address); }

// Copies and memsets

// Where the copy engine of `device` finds an address. What is in no region is the host's.
static char *reach(Address address, int device) {
    Region *region = find(address);
    if (region && region->kind == MAPPED && !(region->access >> device & 1)) return NULL;
    return region ? region->bytes + (address - region->start) : (char *)address;
}

static char *row(const Side *side, size_t y, size_t z, int device) {
    Address first = side->type == HOST ? side->host : side->device;
    Region *region = find(first);
    if (side->type != UNIFIED && (side->type == HOST) != (!region || region->kind == PINNED)) return NULL;
    first += ((side->z + z) * side->height + side->y + y) * side->pitch + side->x;
    return reach(first, side->context ? GPU(side->context) : device);
}

static int copy_now(const Copy *copy, int device) {
    for (size_t z = 0; z < copy->depth; z++) {
        for (size_t y = 0; y < copy->height; y++) {
            char *to = row(&copy->to, y, z, device), *from = row(&copy->from, y, z, device);
            if (!to || !from) return INVALID_VALUE;
            memmove(to, from, copy->width);
        }
    }
    return 0;
}

static int set_now(const Memset *set, int device) {
    char *to = reach(set->to, device);
    return to ? memset(to, set->value, set->width), 0 : INVALID_VALUE;
}

static int add_copy(Node *out, Graph graph, const Copy *copy, int device);

static int copy_in(Stream stream, Copy copy) {
    Node node;
    stream = real(stream);
    if (!stream->capture) return copy_now(&copy, stream->device);
    return copy.to.context ? CAPTURE_UNSUPPORTED : add_copy(&node, stream->capture, &copy, stream->device);
}

static Copy linear(Address to, Address from, size_t size) {
    return (Copy){{.type = UNIFIED, .device = from}, {.type = UNIFIED, .device = to}, size, 1, 1};
}

static Copy linear_peer(Address to, Context to_context, Address from, Context from_context, size_t size) {
    Side source = {.type = DEVICE, .device = from, .context = from_context};
    return (Copy){source, {.type = DEVICE, .device = to, .context = to_context}, size, 1, 1};
}

static Side from_2d(Side2d side) { return (Side){side.x, side.y, 0, 0, side.type, side.host, side.device, .pitch = side.pitch}; }
static Copy flat(const Copy2d *copy) { return (Copy){from_2d(copy->from), from_2d(copy->to), copy->width, copy->height, 1}; }
static int plain(const Copy *copy) { return copy->from.context || copy->to.context ? INVALID_VALUE : 0; }
static int peer(const Copy *copy) { return copy->from.context && copy->to.context ? 0 : INVALID_CONTEXT; }

int cuMemcpy(Address to, Address from, size_t size) { return copy_in(0, linear(to, from, size)); }
int cuMemcpyAsync(Address to, Address from, size_t size, Stream stream) { return copy_in(stream, linear(to, from, size)); }
int cuMemcpyDtoD_v2() __attribute__((alias("cuMemcpy"))), cuMemcpyHtoD_v2() __attribute__((alias("cuMemcpy")));
int cuMemcpyDtoDAsync_v2() __attribute__((alias("cuMemcpyAsync")));
int cuMemcpyHtoDAsync_v2() __attribute__((alias("cuMemcpyAsync"))), cuMemcpyDtoHAsync_v2() __attribute__((alias("cuMemcpyAsync")));
int cuMemcpy2D_v2(const Copy2d *copy) { return copy_in(0, flat(copy)); }
int cuMemcpy2DAsync_v2(const Copy2d *copy, Stream stream) { return copy_in(stream, flat(copy)); }
int cuMemcpy3D_v2(const Copy *copy) { return plain(copy) ?: copy_in(0, *copy); }
int cuMemcpy3DAsync_v2(const Copy *copy, Stream stream) { return plain(copy) ?: copy_in(stream, *copy); }
int cuMemcpy3DPeer(const Copy *copy) { return peer(copy) ?: copy_in(0, *copy); }
int cuMemcpy3DPeerAsync(const Copy *copy, Stream stream) { return peer(copy) ?: copy_in(stream, *copy); }
int cuMemcpyPeer(Address to, Context a, Address from, Context b, size_t size) { return copy_in(0, linear_peer(to, a, from, b, size)); }

int cuMemcpyPeerAsync(Address to, Context a, Address from, Context b, size_t size, Stream stream) {
    return copy_in(stream, linear_peer(to, a, from, b, size));
}

int cuMemcpyBatchAsync_v2(Address *to, Address *from, size_t *sizes, size_t count, void *attributes, size_t *indexes, size_t kinds, Stream stream) {
    for (size_t i = 0; i < count; i++) TRY(copy_in(stream, linear(to[i], from[i], sizes[i])));
    return 0;
}

int cuMemcpyWithAttributesAsync(Address to, Address from, size_t size, void *attributes, Stream stream) {
    return copy_in(stream, linear(to, from, size));
}

int cuMemcpy3DBatchAsync_v2(size_t count, const BatchCopy *copy, uint64_t flags, Stream stream) {
    for (; count--; copy++) {
        Side from = {.type = UNIFIED, .device = copy->from.address, .pitch = copy->from.row, .height = copy->from.layer};
        Side to = {.type = UNIFIED, .device = copy->to.address, .pitch = copy->to.row, .height = copy->to.layer};
        TRY(copy_in(stream, (Copy){from, to, copy->width, copy->height, copy->depth}));
    }
    return 0;
}

int cuStreamWriteValue64_v2(Stream stream, uint64_t *registered, uint64_t value) {
    return getenv("UNMAPPED") ? failure = ILLEGAL_ADDRESS : (*registered = value), 0;
}

int cuMemcpy3DWithAttributesAsync(const BatchCopy *copy, uint64_t flags, Stream stream) {
    return cuMemcpy3DBatchAsync_v2(1, copy, flags, stream);
}

int cuMemsetD8_v2(Address to, uint8_t value, size_t size) { return set_now(&(Memset){to, 0, value, 1, size, 1}, current()); }

// Graphs. Their nodes run in the order of their making, and an executable graph is a clone.

typedef struct { void (*destroy)(void *); void *argument; int references; } UserObject;
struct Node { int kind, device; Copy copy; Memset set; Graph child; Node original; };
struct Graph { size_t count; struct Node nodes[MAX_NODES]; UserObject *owned; };

static _Atomic int user_objects;

int driver_user_objects(void) { return user_objects; }

static int release(UserObject *object) {
    if (--object->references == 0) object->destroy(object->argument), user_objects--;
    return 0;
}

static int add(Node *out, Graph graph, struct Node node) { return *(*out = &graph->nodes[graph->count++]) = node, 0; }

static int reaches(const Copy *copy, int device) {
    return plain(copy) ?: row(&copy->to, 0, 0, device) && row(&copy->from, 0, 0, device) ? 0 : INVALID_VALUE;
}

static int add_copy(Node *out, Graph graph, const Copy *copy, int device) {
    return reaches(copy, device) ?: add(out, graph, (struct Node){MEMCPY_NODE, device, *copy});
}

static Graph clone_graph(Graph graph) {
    Graph copy = memcpy(malloc(sizeof *graph), graph, sizeof *graph);
    if (graph->owned) graph->owned->references++;
    for (size_t i = 0; i < graph->count; i++) {
        copy->nodes[i].original = &graph->nodes[i];
        if (graph->nodes[i].child) copy->nodes[i].child = clone_graph(graph->nodes[i].child);
    }
    return copy;
}

static int destroy_graph(Graph graph) {
    for (size_t i = 0; i < graph->count; i++) {
        if (graph->nodes[i].child) destroy_graph(graph->nodes[i].child);
    }
    if (graph->owned) release(graph->owned);
    return free(graph), 0;
}

static int run(Graph graph) {
    for (Node node = graph->nodes; node < graph->nodes + graph->count; node++) {
        TRY(node->child ? run(node->child) : node->kind == MEMCPY_NODE ? copy_now(&node->copy, node->device) : set_now(&node->set, node->device));
    }
    return 0;
}

int cuGraphCreate(Graph *out) { return *out = NEW(struct Graph, 0), 0; }
int cuGraphDestroy(Graph graph) { return destroy_graph(graph); }
int cuGraphExecDestroy(Graph graph) { return destroy_graph(graph); }
int cuGraphInstantiateWithFlags(Graph *out, Graph graph) { return *out = clone_graph(graph), 0; }
int cuGraphLaunch(Graph graph) { return run(graph); }
int cuStreamBeginCapture_v2(Stream stream) { return stream->capture = NEW(struct Graph, 0), 0; }
int cuStreamBeginRecaptureToGraph(Stream stream, int mode, Graph graph) { return stream->capture = graph, 0; }
int cuStreamEndCapture(Stream stream, Graph *out) { return *out = stream->capture, stream->capture = NULL, *out == invalidated ? CAPTURE_INVALIDATED : 0; }
// An event is the stream that it was last recorded in.
int cuStreamWaitEvent(Stream stream, Stream recorded) { return real(stream)->capture = recorded->capture, 0; }
int cuUserObjectCreate(UserObject **out, void *argument, void (*destroy)(void *)) { return user_objects++, *out = NEW(UserObject, destroy, argument, 1), 0; }
int cuUserObjectRelease(UserObject *object) { return release(object); }
int cuGraphRetainUserObject(Graph graph, UserObject *object) { return object->references++, graph->owned = object, 0; }
int cuGraphNodeGetType(Node node, int *out) { return *out = node->kind, 0; }
int cuGraphChildGraphNodeGetGraph(Node node, Graph *out) { return *out = node->child, 0; }
int cuGraphMemcpyNodeGetParams(Node node, Copy *out) { return *out = node->copy, 0; }
int cuGraphMemsetNodeGetParams(Node node, Memset *out) { return *out = node->set, 0; }
SUCCEEDS(cuStreamUpdateCaptureDependencies)

int cuStreamGetCaptureInfo_v2(Stream stream, int *status, uint64_t *id, Graph *graph, Node **after, size_t *count) {
    return *status = 1, *graph = stream->capture, *after = NULL, *count = 0;
}

int cuGraphGetNodes(Graph graph, Node *nodes, size_t *count) {
    for (size_t i = 0; nodes && i < graph->count; i++) nodes[i] = &graph->nodes[i];
    return *count = graph->count, 0;
}

int cuGraphAddMemcpyNode(Node *out, Graph graph, Node *after, size_t count, const Copy *copy, Context context) {
    return add_copy(out, graph, copy, GPU(context));
}

int cuGraphAddNode_v2(Node *out, Graph graph, Node *after, void *edges, size_t count, const CopyNodeParams *params) {
    return add_copy(out, graph, &params->copy, GPU(params->context));
}

int cuGraphAddNode_v3() __attribute__((alias("cuGraphAddNode_v2")));

int cuGraphAddMemsetNode(Node *out, Graph graph, Node *after, size_t count, const Memset *set, Context context) {
    return reach(set->to, GPU(context)) ? add(out, graph, (struct Node){MEMSET_NODE, GPU(context), .set = *set}) : INVALID_VALUE;
}

int cuGraphAddChildGraphNode(Node *out, Graph graph, Node *after, size_t count, Graph child) {
    return add(out, graph, (struct Node){GRAPH_NODE, .child = clone_graph(child)});
}

int cuGraphExecMemcpyNodeSetParams(Graph executable, Node original, const Copy *copy) {
    Node node = executable->nodes;
    while (node->original != original) node++;
    return node->kind != MEMCPY_NODE ? INVALID_VALUE : reaches(copy, node->device) ?: (node->copy = *copy, 0);
}

// Kernels do nothing.

SUCCEEDS(cuLaunchKernel)
int cuLibraryLoadData(void **out) { return *out = malloc(1), 0; }
int cuLibraryGetKernel(void **out) { return *out = malloc(1), 0; }
