/* Stacks that take turns on one host thread. */
#ifndef HK_RUNTIME_EMULATOR_FIBER_H
#define HK_RUNTIME_EMULATOR_FIBER_H

#include <stdbool.h>
#include <stddef.h>

#ifndef __x86_64__
#include <ucontext.h>
#endif

/* A zeroed fiber stands for the host thread's own stack. */
typedef struct hk_fiber {
#ifdef __x86_64__
    void *stack_pointer;
#else
    ucontext_t context;
#endif
    char *stack;
    size_t stack_bytes;
    void (*entry)(void);
} hk_fiber;

/* Makes the fiber start `entry`, which never returns, when it is next switched to. Keeps a stack
 * that it already has. False if there is no memory. */
bool hk_fiber_start(hk_fiber *fiber, void (*entry)(void));
void hk_fiber_switch(hk_fiber *from, hk_fiber *to);
void hk_fiber_free(hk_fiber *fiber);

#endif
