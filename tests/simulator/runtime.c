/* The part of libamdhip64 that knows about code and memory. Streams, graphs, events and the choice
 * of a device are the emulator's. */
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#pragma GCC visibility push(default)
#include <hip/hip_runtime_api.h>

void *__hipRegisterFatBinary(const void *wrapper);
void __hipRegisterFunction(void *binary, const void *function, char *name);
#pragma GCC visibility pop

#include "allocations.h"
#include "kernels.h"
#include "runtime/emulator/state.h"

enum { MAX_ARGUMENT_BYTES = 4096 };
static const size_t DEVICE_BYTES = (size_t)64 << 30;

/* One launch or allocation at a time. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

const chip *simulated_chip(void) {
    /* One die of an MI250X, an MI300X and an MI355X. */
    static const chip chips[] = {{"gfx90a", 110, 64 << 10, .flushes_matrix_subnormals = true},
                                 {"gfx942", 304, 64 << 10, .is_fp8_fnuz = true},
                                 {"gfx950", 256, 160 << 10}};
    static const chip *_Atomic chosen;
    if (chosen)
        return chosen;
    const char *name = getenv("HIPKV_SIMULATOR_ARCH");
    for (size_t i = 0; name && i < sizeof chips / sizeof *chips; i++)
        if (strcmp(name, chips[i].name) == 0)
            return chosen = &chips[i];
    stop(EXIT_CANNOT_JUDGE, NULL, "only gfx90a, gfx942 and gfx950 are simulated");
}

hipError_t hipRuntimeGetVersion(int *version) {
    *version = HIP_VERSION;
    return hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int device) {
    (void)device;
    memset(properties, 0, sizeof *properties);
    snprintf(properties->name, sizeof properties->name, "CPU simulating %s",
             simulated_chip()->name);
    snprintf(properties->gcnArchName, sizeof properties->gcnArchName, "%s:sramecc+:xnack-",
             simulated_chip()->name);
    return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t attribute, int device) {
    (void)device;
    switch (attribute) {
    case hipDeviceAttributeMultiprocessorCount: *value = simulated_chip()->compute_units; break;
    case hipDeviceAttributeMaxSharedMemoryPerBlock: *value = simulated_chip()->lds_bytes; break;
    case hipDeviceAttributeWarpSize: *value = LANES; break;
    case hipDeviceAttributeMaxGridDimX: *value = hk_emulator_max_blocks(); break;
    default: return hk_emulator_fail(hipErrorInvalidValue, "the attribute is not simulated");
    }
    return hipSuccess;
}

static hipError_t allocate_for(int device, void **pointer, size_t bytes) {
    const hipError_t error = hk_emulator_forbid_capture();
    *pointer = NULL;
    if (error != hipSuccess || bytes == 0)
        return error;
    pthread_mutex_lock(&lock);
    *pointer = bytes <= DEVICE_BYTES ? allocate(bytes, device) : NULL;
    pthread_mutex_unlock(&lock);
    return *pointer ? hipSuccess : hk_emulator_fail(hipErrorOutOfMemory, "out of memory");
}

hipError_t hipMalloc(void **pointer, size_t bytes) {
    return allocate_for(hk_emulator_current_device(), pointer, bytes);
}

hipError_t hipHostAlloc(void **pointer, size_t bytes, unsigned flags) {
    (void)flags;
    return allocate_for(PINNED, pointer, bytes);
}

hipError_t hipFree(void *pointer) {
    const hipError_t error = hk_emulator_forbid_capture();
    if (error != hipSuccess || !pointer)
        return error;
    pthread_mutex_lock(&lock);
    const bool is_released = release(pointer);
    pthread_mutex_unlock(&lock);
    return is_released ? hipSuccess : hk_emulator_fail(hipErrorInvalidValue, "not an allocation");
}

hipError_t hipHostFree(void *pointer) {
    return hipFree(pointer);
}

hipError_t hipMemGetInfo(size_t *available, size_t *total) {
    pthread_mutex_lock(&lock);
    const size_t used = allocated_bytes(hk_emulator_current_device());
    pthread_mutex_unlock(&lock);
    *total = DEVICE_BYTES;
    *available = used < DEVICE_BYTES ? DEVICE_BYTES - used : 0;
    return hipSuccess;
}

hipError_t hipPointerGetAttribute(void *value, hipPointer_attribute attribute, void *pointer) {
    pthread_mutex_lock(&lock);
    const allocation *owner = find_allocation((uintptr_t)pointer, 1);
    const int device = owner ? owner->device : THE_RUNTIMES;
    pthread_mutex_unlock(&lock);
    if (device != THE_RUNTIMES && attribute == HIP_POINTER_ATTRIBUTE_MEMORY_TYPE)
        *(unsigned *)value = device == PINNED ? hipMemoryTypeHost : hipMemoryTypeDevice;
    else if (device != THE_RUNTIMES && attribute == HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
        *(int *)value = device == PINNED ? 0 : device;
    else
        return hk_emulator_fail(hipErrorInvalidValue, "unknown memory or attribute");
    return hipSuccess;
}

typedef struct registration {
    struct registration *next;
    const void *function;
    const code_object *code;
    const char *name;
    kernel kernel; /* from its first launch on */
} registration;

static registration *registrations;

/* Where HIPKV_SIMULATOR_COVERAGE keeps a kernel's marks: FOLDER/BINARY.KERNEL. */
static bool coverage_path(const registration *r, char path[PATH_MAX]) {
    const char *folder = getenv("HIPKV_SIMULATOR_COVERAGE");
    Dl_info binary;
    return folder && dladdr(r->function, &binary) &&
           snprintf(path, PATH_MAX, "%s/%s.%s", folder, basename(binary.dli_fname), r->name) > 0;
}

/* Processes share the marks through their file. */
static void prepare_kernel(registration *r) {
    kernel *k = &r->kernel;
    describe_kernel(r->code, r->name, k);
    decode_kernel(k);
    char path[PATH_MAX];
    if (!coverage_path(r, path)) {
        k->executed = must_allocate((size_t)k->num_instructions, 1);
        return;
    }
    const int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    k->executed = mmap(NULL, (size_t)k->num_instructions, PROT_WRITE, MAP_SHARED, file, 0);
    if (k->executed == MAP_FAILED || ftruncate(file, k->num_instructions) != 0)
        stop(EXIT_CANNOT_JUDGE, NULL, "cannot write %s: %m", path);
    close(file);
}

void *__hipRegisterFatBinary(const void *wrapper) {
    const struct {
        uint32_t magic, version;
        const char *bundle;
    } *fat_binary = wrapper;
    code_object *code = must_allocate(1, sizeof *code);
    pthread_mutex_lock(&lock);
    *code = load_code_object(fat_binary->bundle);
    pthread_mutex_unlock(&lock);
    return code;
}

void __hipRegisterFunction(void *binary, const void *function, char *name) {
    const code_object *code = binary;
    if (!code->file)
        return;
    registration *r = must_allocate(1, sizeof *r);
    pthread_mutex_lock(&lock);
    *r = (registration){registrations, function, code, name};
    registrations = r;
    /* A kernel that never runs still counts against the coverage. */
    char path[PATH_MAX];
    if (coverage_path(r, path) && access(path, F_OK) != 0)
        prepare_kernel(r);
    pthread_mutex_unlock(&lock);
}

/* Null if the program has no code of that function for the chip. */
static const kernel *find_kernel(const void *function) {
    pthread_mutex_lock(&lock);
    registration *r = registrations;
    while (r && r->function != function)
        r = r->next;
    if (r && !r->kernel.name)
        prepare_kernel(r);
    pthread_mutex_unlock(&lock);
    return r ? &r->kernel : NULL;
}

typedef struct launch {
    const kernel *kernel;
    uint32_t blocks, threads, lds_bytes;
    char arguments[MAX_ARGUMENT_BYTES];
} launch;

static hipError_t run_launch(const void *payload) {
    const launch *l = payload;
    pthread_mutex_lock(&lock);
    run_grid(l->kernel, l->arguments, l->blocks, l->threads, l->lds_bytes);
    pthread_mutex_unlock(&lock);
    return hipSuccess;
}

hipError_t hipLaunchKernel(const void *function, dim3 grid, dim3 block_size, void **arguments,
                           size_t lds_bytes, hipStream_t stream) {
    const kernel *k = find_kernel(function);
    if (!k)
        return hk_emulator_fail(hipErrorInvalidDeviceFunction, "no code for this chip");
    if (k->unsupported)
        stop(EXIT_CANNOT_JUDGE, NULL, "%s: %s", k->name, k->unsupported);
    if (grid.y != 1 || grid.z != 1 || block_size.y != 1 || block_size.z != 1)
        stop(EXIT_CANNOT_JUDGE, NULL, "%s: only one dimension is simulated", k->name);
    if (grid.x == 0 || grid.x > (uint32_t)hk_emulator_max_blocks() || block_size.x == 0 ||
        block_size.x > (uint32_t)k->max_threads || (uint64_t)grid.x * block_size.x > UINT32_MAX ||
        k->argument_bytes > MAX_ARGUMENT_BYTES ||
        lds_bytes + (size_t)k->static_lds_bytes > (size_t)simulated_chip()->lds_bytes)
        return hk_emulator_fail(hipErrorInvalidConfiguration, "the launch is past a limit");
    launch l = {k, grid.x, block_size.x, (uint32_t)lds_bytes};
    fill_with_garbage(l.arguments, sizeof l.arguments, NAN_GARBAGE);
    for (int i = 0; i < k->num_arguments; i++)
        memcpy(l.arguments + k->arguments[i].offset, arguments[i], (size_t)k->arguments[i].bytes);
    return hk_emulator_submit(stream, run_launch, &l, sizeof l);
}
