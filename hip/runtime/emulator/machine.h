/* The emulated GPU, as kernels and the emulated runtime see it. */
#ifndef HK_RUNTIME_EMULATOR_MACHINE_H
#define HK_RUNTIME_EMULATOR_MACHINE_H

#include "hip_api.h"
#include "target/compiled.h"

#define HK_KIB_COLUMN(name, family, matrix, fp8, wave, xcd, units, banks, kib, ...) kib
enum { EMULATED_WAVE_SIZE = HK_WAVE_SIZE };
enum { EMULATED_SHARED_BYTES = HK_COMPILED(HK_KIB_COLUMN) * 1024 };
enum { EMULATED_MAX_THREADS = 1024, EMULATED_COMPUTE_UNITS = 8 };
enum { EMULATED_XCDS = 6 }; /* as an MI300A has; the simulator has the usual eight */

/* What hk_kernel.function points to. */
typedef struct emulated_kernel {
    void (*run)(const void *parameters, int64_t first_block);
    size_t parameter_bytes;
} emulated_kernel;

typedef struct emulated_thread {
    uint32_t index;
    uint32_t block;
    char *shared;
} emulated_thread;

/* Constant, because each thread is a fiber with a stack of its own. */
HK_EMULATOR_API __attribute__((const)) const emulated_thread *hipkv_emulator_thread(void);

HK_EMULATOR_API void hipkv_emulator_block_barrier(void);

/* Waits for every lane of the wave, then calls `operation` once, with each lane's operands. */
typedef void emulated_wave_operation(void *const *lane_operands);
HK_EMULATOR_API void hipkv_emulator_wave_operation(emulated_wave_operation *operation,
                                                   void *operands);

/* Runs a whole launch. Returns null, or what the kernel did wrong. */
HK_EXTERN const char *hk_emulate_grid(const emulated_kernel *kernel, const void *parameters,
                                      int64_t first_block, uint32_t blocks, uint32_t threads,
                                      size_t shared_bytes);

#endif
