#include "fiber.h"

#include <stdint.h>
#include <sys/mman.h>

enum { STACK_BYTES = 256 * 1024, GUARD_BYTES = 64 * 1024 };

#ifdef HK_SANITIZE
#include <sanitizer/asan_interface.h>

static _Thread_local hk_fiber *leaving, *entering;

/* The sanitiser tells us where the stack that we left is: the host thread's is not known before. */
static void finish_switch(void *fake_stack) {
    __sanitizer_finish_switch_fiber(fake_stack, (const void **)&leaving->stack,
                                    &leaving->stack_bytes);
}

static void enter(void) {
    finish_switch(NULL);
    entering->entry();
}
#endif

#ifdef __x86_64__
/* swapcontext makes a system call, and a matrix instruction takes 65 switches. It ends in a jump
 * because a return would be predicted to go back to the fiber that left. */
void hk_swap_stacks(void **save, void *restore);
__asm__(".text\n.globl hk_swap_stacks\n.hidden hk_swap_stacks\n.type hk_swap_stacks, @function\n"
        "hk_swap_stacks:\n"
        "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "mov %rsp, (%rdi); mov %rsi, %rsp\n"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
        "pop %rax; jmp *%rax\n");

static void prepare_context(hk_fiber *fiber, void (*entry)(void)) {
    enum { SAVED_REGISTERS = 6 };
    /* Staggered, or all stack tops would fall in the same cache sets. */
    const size_t stagger = (uintptr_t)fiber / sizeof *fiber % 64 * 320;
    void (**top)(void) = (void (**)(void))(fiber->stack + fiber->stack_bytes - stagger);
    top[-1] = NULL;
    top[-2] = entry;
    fiber->stack_pointer = (void *)(top - 2 - SAVED_REGISTERS);
}

static void swap_contexts(hk_fiber *from, hk_fiber *to) {
    hk_swap_stacks(&from->stack_pointer, to->stack_pointer);
}
#else
static void prepare_context(hk_fiber *fiber, void (*entry)(void)) {
    getcontext(&fiber->context);
    fiber->context.uc_stack = (stack_t){.ss_sp = fiber->stack, .ss_size = fiber->stack_bytes};
    makecontext(&fiber->context, entry, 0);
}

static void swap_contexts(hk_fiber *from, hk_fiber *to) {
    swapcontext(&from->context, &to->context);
}
#endif

bool hk_fiber_start(hk_fiber *fiber, void (*entry)(void)) {
    if (!fiber->stack) {
        char *guard = mmap(NULL, GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (guard == MAP_FAILED)
            return false;
        mprotect(guard, GUARD_BYTES, PROT_NONE);
        fiber->stack = guard + GUARD_BYTES;
        fiber->stack_bytes = STACK_BYTES;
    }
#ifdef HK_SANITIZE
    ASAN_UNPOISON_MEMORY_REGION(fiber->stack, fiber->stack_bytes);
    fiber->entry = entry;
    entry = enter;
#endif
    prepare_context(fiber, entry);
    return true;
}

void hk_fiber_switch(hk_fiber *from, hk_fiber *to) {
#ifdef HK_SANITIZE
    void *fake_stack = NULL;
    leaving = from;
    entering = to;
    __sanitizer_start_switch_fiber(&fake_stack, to->stack, to->stack_bytes);
    swap_contexts(from, to);
    finish_switch(fake_stack);
#else
    swap_contexts(from, to);
#endif
}

void hk_fiber_free(hk_fiber *fiber) {
#ifdef HK_SANITIZE
    /* Its frames never return, and their marks would pass to the next owner of these addresses. */
    ASAN_UNPOISON_MEMORY_REGION(fiber->stack, fiber->stack_bytes);
#endif
    if (fiber->stack)
        munmap(fiber->stack - GUARD_BYTES, GUARD_BYTES + STACK_BYTES);
    fiber->stack = NULL;
}
