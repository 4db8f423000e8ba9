// A program that links to no library but the driver. Each argument is a step.

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "stand_ins.h"

int cuInit(unsigned), cuMemAlloc_v2(Address *, size_t);
__attribute__((weak)) Gemm cublasSgemm_v2;
__attribute__((weak)) int ncclGroupStart(void);

static int handle, count = 10;
static const float two = 2;
static Address a;

static void call(Gemm *gemm) {
    const char *error = dlerror();
    if (!gemm || error) printf("%s, %s\n", gemm ? "found" : "absent", error ? "error" : "no error");
    else gemm(&handle, 0, 0, count, 1, 1, &two, a, count, a, 1, &two, a, count);
}

int main(int argc, char **argv) {
#define ON(name) if (!strcmp(step, name))
    void *libraries[8], *library = NULL;
    int loaded = 0;
    cuInit(0), cuMemAlloc_v2(&a, 40);
    for (char *step; (step = *++argv);) {
        ON("local") library = libraries[loaded++] = dlopen(*++argv, RTLD_LAZY | RTLD_LOCAL);
        ON("global") library = libraries[loaded++] = dlopen(*++argv, RTLD_LAZY | RTLD_GLOBAL);
        ON("first") library = libraries[0];
        ON("close") dlclose(library);
        ON("overstep") count++;
        ON("multiply") ((int (*)(int *, const float *, Address, int))dlsym(library, "multiply"))(&handle, &two, a, count);
        ON("jump") call(dlsym(library, "jump"));
        ON("look-up") call(((Gemm * (*)(void)) dlsym(library, "look_up"))());
        ON("dlsym") call(dlsym(library, "cublasSgemm_v2"));
        ON("default") call(dlsym(RTLD_DEFAULT, "cublasSgemm_v2"));
        ON("next") call(dlsym(RTLD_NEXT, "cublasSgemm_v2"));
        ON("program") call(dlsym(dlopen(NULL, RTLD_LAZY), "cublasSgemm_v2"));
        ON("often") for (int i = 0; i < 2000; i++) dlsym(library, "cublasSgemm_v2");
        ON("weak") printf("%d %d\n", cublasSgemm_v2(&handle, 0, 0, 1, 1, 1, &two, a, 1, a, 1, &two, a, 1), ncclGroupStart());
    }
    return 3;
}
