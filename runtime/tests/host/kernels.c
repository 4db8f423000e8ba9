// Loads the module in the file that is its first argument. Each further argument is a step.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int cuInit(unsigned), cuMemAlloc_v2(uint64_t *, size_t), cuModuleLoadData(void **, const void *), cuModuleUnload(void *);
int cuModuleGetFunction(void **, void *, const char *), cuFuncSetAttribute(void *, int, int);
int cuLaunchKernel(void *, int, int, int, int, int, int, int, void *, void **, void **);
int cuDevicePrimaryCtxRetain(void **, int), cuDevicePrimaryCtxReset_v2(int);
extern int driver_is_busy, driver_holds_queues, driver_tells_copies;

static void *module, *stream;

static void *function(const char *name) {
    static struct { const char *name; void *handle; } known[8];
    int index = 0;
    while (known[index].name && strcmp(known[index].name, name)) index++;
    if (!known[index].name) cuModuleGetFunction(&known[index].handle, module, known[index].name = name);
    return known[index].handle;
}

static void launch(const char *name, uint64_t buffer, int threads) {
    void *arguments[] = {&buffer};
    cuLaunchKernel(function(name), 1, 1, 1, threads, 1, 1, 0, stream, arguments, NULL);
}

int main(int argc, char **argv) {
#define ON(name) if (!strcmp(step, name))
    static char image[1 << 16];
    uint64_t buffer;
    fread(image, 1, sizeof image - 1, fopen(*++argv, "r"));
    cuInit(0), cuMemAlloc_v2(&buffer, 400), cuModuleLoadData(&module, image);
    for (char *step; (step = *++argv);) {
        ON("get") function(*++argv);
        ON("fits") launch(*++argv, buffer, 100);
        ON("overruns") launch(*++argv, buffer, 101);
        ON("untracked") launch(*++argv, 0x7c0000000000, 100);
        ON("share") cuFuncSetAttribute(function(*++argv), 8, 100000);
        ON("busy") driver_is_busy = 1;
        ON("idle") driver_is_busy = 0;
        ON("held") driver_holds_queues = 1;
        ON("allocate") cuMemAlloc_v2(&(uint64_t){0}, 4 << 20);
        ON("stream") stream = (void *)atol(*++argv);
        ON("copies") driver_tells_copies = 1;
        ON("retain") cuDevicePrimaryCtxRetain(&(void *){0}, 0);
        ON("reset") cuDevicePrimaryCtxReset_v2(0);
        ON("unload") cuModuleUnload(module);
    }
    return 3;
}
