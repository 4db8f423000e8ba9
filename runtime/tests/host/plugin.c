// A library that links to one version of the stand-in for cuBLAS, as a Python extension does.

#include <dlfcn.h>

#include "stand_ins.h"

int multiply(int *handle, const float *factor, Address a, int count) {
    return cublasSgemm_v2(handle, 0, 0, count, 1, 1, factor, a, count, a, 1, factor, a, count);
}

// Jumps to the function, which then returns to a caller that does not know cuBLAS.
__asm__(".text\n.globl jump\n.type jump, @function\njump: jmp cublasSgemm_v2@PLT");

void *look_up(void) { return dlsym(RTLD_DEFAULT, "cublasSgemm_v2"); }
