// A driver-API program for the stand-in. Its argument picks what it does.

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

typedef int Allocate(uint64_t *, uint64_t);
typedef int Find(const char *, void **, int, uint64_t, int *);
Allocate cuMemAlloc_v2;
int cuInit(unsigned), cuMemFree_v2(uint64_t), cuMemsetD8_v2(uint64_t, char, uint64_t), cuCtxDestroy_v2(uint64_t);
int cuCtxAttach(uint64_t *, unsigned), cuCtxDetach(uint64_t), driver_is_last(void), driver_waits(void);
int cuDevicePrimaryCtxRetain(uint64_t *, int), cuDevicePrimaryCtxRelease_v2(int), cuCtxSynchronize(void);
int cuGreenCtxCreate(uint64_t *, void *, int, unsigned), cuMemFreeHost(uint64_t);
int cuMemAllocPitch_v2(uint64_t *, uint64_t *, uint64_t, uint64_t, unsigned);
int cuDevicePrimaryCtxReset_v2(int), cuStreamBeginCapture_v2(uint64_t, unsigned), cuMemUnmap(uint64_t, uint64_t);
int cuMemAddressReserve(uint64_t *, uint64_t, uint64_t, uint64_t, uint64_t);
int cuMemMap(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t);
int cuGraphInstantiateWithFlags(uint64_t *, uint64_t, uint64_t), cuGraphLaunch(uint64_t, uint64_t);
int cuGraphExecKernelNodeSetParams_v2(uint64_t, uint64_t, void *), cuGraphExecNodeSetParams(uint64_t, uint64_t, void *);
int cuGraphExecChildGraphNodeSetParams(uint64_t, uint64_t, uint64_t);
int cuStreamIsCapturing(uint64_t, int *);
Find cuGetProcAddress_v2;
void driver_watch(uint64_t), driver_clear(uint64_t);
int driver_reads(void);

static uint64_t freed_late, destroyed_late;

__attribute__((destructor)) static void free_late(void) {
    cuMemFree_v2(freed_late);
    if (destroyed_late) cuCtxDestroy_v2(destroyed_late);
}

static void tell(const char *route, Allocate *allocate) {
    uint64_t address;
    allocate(&address, 100);
    printf("%s %s\n", route, address >> 41 < 37 ? "placed" : "native");
}

static void routes(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *found;
    tell("linked", cuMemAlloc_v2);
    tell("dlsym", dlsym(driver, "cuMemAlloc_v2"));
    tell("default", dlsym(RTLD_DEFAULT, "cuMemAlloc_v2"));
    ((Find *)dlsym(driver, "cuGetProcAddress_v2"))("cuGetProcAddress", &found, 12000, 0, NULL);
    Find *find = found;
    find("cuMemAlloc", &found, 12000, 0, NULL);
    tell("found", found);
    find("cuMemAlloc", &found, 90000, 0, NULL);
    tell("future", found);
    printf("next %d\n", driver_is_last());
    printf("missing %d\n", dlsym(driver, "cuMemAllocManaged") == NULL && dlerror() != NULL);
    printf("absent %d\n", dlsym(RTLD_DEFAULT, "cuMemAllocManaged") == NULL);
}

static void *churn(void *unused) {
    for (int i = 0; i < 300; i++) {
        uint64_t address;
        if (cuMemAlloc_v2(&address, 1 + i * 37) || cuMemFree_v2(address)) abort();
    }
    return NULL;
}

static void fork_among_threads(void) {
    pthread_t threads[3];
    for (int i = 0; i < 3; i++) pthread_create(&threads[i], NULL, churn, NULL);
    for (int i = 0; i < 20; i++) {
        uint64_t address;
        int status;
        if (fork() == 0) exit(cuMemAlloc_v2(&address, 8) + 7);
        if (wait(&status) < 0 || !WIFEXITED(status) || WEXITSTATUS(status) != 7) abort();
    }
    for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
}

static void grow(void) {
    uint64_t address;
    int small = cuMemAlloc_v2(&address, 101), large = cuMemAlloc_v2(&address, 8 << 20);
    printf("%d %d %d\n", small, large, cuMemAlloc_v2(&address, 50));
}

// The test's daemon hangs up at 200 bytes, and has no room for 400 once it is back.
static void outlast(void) {
    uint64_t address;
    if (cuMemAlloc_v2(&address, 200) || cuMemAlloc_v2(&address, 300)) abort();
    cuMemFree_v2(address + 1);
    while (cuMemAlloc_v2(&address, 400) == 0) cuMemFree_v2(address), usleep(20000);
}

// One line allocates by two routes, whose stacks differ only in frames that no report shows.
static void leak_by_two_routes(void) {
    Allocate *routes[2] = {cuMemAlloc_v2};
    uint64_t address;
    cuGetProcAddress_v2("cuMemAlloc", (void **)&routes[1], 12000, 0, NULL);
    for (int i = 0; i < 2; i++) routes[i](&address, 200 + i);
}

// Prints whether a free waits for the GPU, as it does unless a stream is being captured.
static void tell_if_free_waits(void) {
    uint64_t address;
    cuMemAlloc_v2(&address, 100);
    int before = driver_waits();
    cuMemFree_v2(address);
    printf("%d\n", driver_waits() > before);
}

// Maps two reservations that happen to touch, and gives the second.
static uint64_t map_neighbours(uint64_t size) {
    uint64_t first, second;
    cuMemAddressReserve(&first, size, 0, 0, 0), cuMemAddressReserve(&second, size, 0, 0, 0);
    cuMemMap(first, size, 0, 1, 0), cuMemMap(second, size, 0, 2, 0);
    return second;
}

// Launches a graph without kernels, and again with one that `how` has put in.
static void swap_kernel_in(const char *how, uint64_t canary) {
    enum { CHILD_NODE = 4 };
    uint64_t exec, kernel[16] = {1}, child[32] = {CHILD_NODE, 0, 1};
    driver_watch(canary);
    cuGraphInstantiateWithFlags(&exec, 0, 0), cuGraphLaunch(exec, 0), puts("swap");
    if (!strcmp(how, "kernel")) cuGraphExecKernelNodeSetParams_v2(exec, 1, kernel);
    if (!strcmp(how, "child")) cuGraphExecChildGraphNodeSetParams(exec, 1, 1);
    if (!strcmp(how, "any")) cuGraphExecNodeSetParams(exec, 1, child);
    cuGraphLaunch(exec, 0);
}

// Changes a canary `when` the background scan first reads it, and takes the `next` step at once.
static void race_scan(const char *when, const char *next, uint64_t buffer, uint64_t canary) {
    uint64_t exec;
    cuGraphInstantiateWithFlags(&exec, 1, 0), cuGraphLaunch(exec, 0);
    if (!strcmp(when, "before")) driver_clear(canary);
    else cuCtxSynchronize();
    driver_watch(canary);
    for (int i = 0; i < 100000 && !driver_reads(); i++) usleep(10);
    driver_clear(canary);
    if (!strcmp(next, "free")) cuMemFree_v2(buffer), _exit(3);
    if (!strcmp(next, "destroy")) cuCtxDestroy_v2(0x100), _exit(3);
}

// Makes a finding with SIGPIPE blocked and sent to `whom`. Prints how often it is pending then.
static void count_sigpipes(const char *whom, uint64_t buffer) {
    sigset_t set;
    int count = 0;
    sigemptyset(&set), sigaddset(&set, SIGPIPE), sigprocmask(SIG_BLOCK, &set, NULL);
    if (!strcmp(whom, "thread")) raise(SIGPIPE);
    if (!strcmp(whom, "process")) kill(getpid(), SIGPIPE);
    cuMemFree_v2(buffer + 4);
    while (sigtimedwait(&set, NULL, &(struct timespec){0}) == SIGPIPE) count++;
    sigprocmask(SIG_BLOCK, NULL, &set);
    printf("%d %d\n", count, sigismember(&set, SIGPIPE));
}

int main(int argc, char **argv) {
#define ON(name) if (!strcmp(argv[1], name))
    uint64_t buffer, other;
    ON("mps") setenv("UNDER_MPS", "1", 1);
    cuInit(0);
    ON("probe") cuDevicePrimaryCtxRetain(&other, 0), cuDevicePrimaryCtxRelease_v2(0), cuDevicePrimaryCtxRetain(&other, 0);
    cuMemAlloc_v2(&buffer, 100);
    ON("probe") cuDevicePrimaryCtxRelease_v2(0), printf("%d\n", driver_waits());
    ON("routes") routes();
    ON("grow") grow();
    ON("outlast") outlast();
    ON("fork") fork_among_threads();
    ON("errors") printf("%d %d\n", cuMemAlloc_v2(&other, 0), cuMemAlloc_v2(&other, 1ull << 35));
    ON("double") for (int i = 0; i < 3; i++) printf("%d\n", cuMemFree_v2(buffer));
    ON("stopped") {
        cuMemFree_v2(buffer + 4);
        printf("%d %d ", cuMemsetD8_v2(buffer, 0, 100), cuMemAlloc_v2(&other, 100));
        printf("%d\n", cuMemFree_v2(buffer));
        if (!strcmp(argv[2], "abort")) abort();
        if (!strcmp(argv[2], "crash")) raise(SIGSEGV);
    }
    ON("asks-after-fault") {
        int is_capturing = -1;
        setenv("FAILED", "1", 1);
        int status = cuStreamIsCapturing(0, &is_capturing);
        printf("%d %d %d\n", status, is_capturing, cuCtxSynchronize());
    }
    ON("interior") cuMemFree_v2(buffer + 4);
    ON("stack") cuMemFree_v2((uint64_t)&other);
    ON("memset") for (int count = 100; count < 102; count++) cuMemsetD8_v2(buffer, 0, count);
    ON("destructor") freed_late = buffer;
    ON("late-destroy") destroyed_late = 0x100;
    ON("late-double") cuMemFree_v2(freed_late = buffer);
    ON("after-destroy") cuCtxDestroy_v2(0x100), printf("%d\n", cuMemFree_v2(buffer));
    ON("detach") {
        uint64_t context;
        cuMemAlloc_v2(&other, 100), cuCtxAttach(&context, 0);
        cuCtxDetach(context), printf("%d ", cuMemFree_v2(other));
        cuCtxDetach(context), printf("%d\n", cuMemFree_v2(buffer));
    }
    ON("green") {
        cuGreenCtxCreate(&other, NULL, 0, 0), setenv("IN_GREEN", "1", 1), setenv("FAILED", "1", 1);
        printf("%d ", cuCtxSynchronize());
        printf("%d\n", cuMemAlloc_v2(&other, 100));
    }
    ON("pitched") cuMemAllocPitch_v2(&buffer, &other, 1 << 20, 2048, 4), cuMemFree_v2(buffer);
    ON("wrong-family") {
        uint64_t pitch;
        cuMemAllocPitch_v2(&other, &pitch, 1 << 20, 2048, 4);
        cuMemFreeHost(buffer), cuMemFreeHost(other);
    }
    ON("two-routes") cuMemFree_v2(buffer), leak_by_two_routes();
    ON("destroy-capturing") cuStreamBeginCapture_v2(0x100, 0), cuCtxDestroy_v2(0x100), tell_if_free_waits();
    ON("reset-capturing") {
        cuDevicePrimaryCtxRetain(&other, 0), cuStreamBeginCapture_v2(0x100, 0);
        cuDevicePrimaryCtxReset_v2(0), tell_if_free_waits();
    }
    ON("destroy-other") cuStreamBeginCapture_v2(0x300, 0), cuCtxDestroy_v2(0x100), tell_if_free_waits();
    ON("unmap-both") other = map_neighbours(2 << 20), cuMemUnmap(other - (2 << 20), 4 << 20), cuMemsetD8_v2(other, 0, 1);
    ON("swap") swap_kernel_in(argv[2], buffer + 100);
    ON("race-scan") race_scan(argv[2], argv[3], buffer, buffer + 100);
    ON("sigpipes") count_sigpipes(argv[2], buffer);
    ON("own-sigpipe") cuMemFree_v2(buffer + 4), fputs("lost", stderr);
    return 3;
}
