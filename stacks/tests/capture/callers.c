// Ways to reach a callback. Built without frame pointers, with NAME as the inner function's name.
#include <alloca.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

typedef void (*callback)(void);
static volatile int sink;

static inline __attribute__((always_inline)) void inlined(callback back) {
    back(); // line 11
    sink++;
}

__attribute__((noinline)) void NAME(callback back) {
    volatile char frame[FRAME];
    frame[0] = 0;
    inlined(back); // line 18
}

void direct(callback back) {
    char *volatile varying = alloca(sink + 100);
    NAME(back); // line 23
    varying[0] = 0;
}

static callback pending;
static void coroutine(void) {
    NAME(pending);
    sink++;
}

void on_coroutine(callback back) {
    static char stack[1 << 18];
    ucontext_t here, there;
    getcontext(&there);
    there.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    there.uc_link = &here;
    makecontext(&there, coroutine, 0);
    pending = back;
    swapcontext(&here, &there);
}

void from_generated_code(callback back) {
    // push rbp; mov ebp, 1; call rdi; pop rbp; ret
    static const unsigned char code[] = {0x55, 0xbd, 1, 0, 0, 0, 0xff, 0xd7, 0x5d, 0xc3};
    void *page = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(page, code, sizeof code);
    mprotect(page, 4096, PROT_READ | PROT_EXEC);
    ((void (*)(callback))page)(back);
    munmap(page, 4096);
}
