/* How the AMD library finds and calls its runtime. Each test is a process, so each binds afresh.
 * HIPKV_TEST_RUNTIME names a libamdhip64.so.N: a real one for the suite `real`, and for the suite
 * `mock`, another than this build's. */
#include <criterion/criterion.h>
#include <dlfcn.h>
#include <hipkv/hipkv.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "mock_runtime.h"

#define ASSERT_ERROR(call, status, text)                                                           \
    do {                                                                                           \
        cr_assert_eq(call, status, "%s", hipkv_last_error());                                      \
        cr_assert(strstr(hipkv_last_error(), text), "%s", hipkv_last_error());                     \
    } while (0)

static const char *runtime_path(void) {
    const char *path = getenv("HIPKV_TEST_RUNTIME");
    return path ? path : MOCK_RUNTIME;
}

/* As Python loads a framework's copy: privately. */
static void *load(const char *path) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    cr_assert_not_null(library, "%s", dlerror());
    return library;
}

static mock_state *load_mock(void) {
    return dlsym(load(runtime_path()), "mock");
}

static char rocm[] = "/tmp/hipkv-rocm-XXXXXX";
static char rocm_lib[sizeof rocm + 8], loaded_runtime[PATH_MAX];

/* Points ROCM_PATH at an installation that holds only this runtime. */
static void install_rocm(const char *runtime) {
    cr_assert_not_null(mkdtemp(rocm));
    snprintf(rocm_lib, sizeof rocm_lib, "%s/lib", rocm);
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%.*s", (int)(strrchr(runtime, '/') - runtime), runtime);
    cr_assert_eq(symlink(folder, rocm_lib), 0);
    setenv("ROCM_PATH", rocm, 1);
}

static void remove_rocm(void) {
    unlink(rocm_lib);
    rmdir(rocm);
}

static int count_runtime(struct dl_phdr_info *library, size_t size, void *count) {
    (void)size;
    if (strstr(library->dlpi_name, "libamdhip64")) {
        cr_assert_not_null(realpath(library->dlpi_name, loaded_runtime));
        ++*(int *)count;
    }
    return 0;
}

static int loaded_runtimes(void) {
    int count = 0;
    dl_iterate_phdr(count_runtime, &count);
    return count;
}

static void assert_only_runtime(const char *path) {
    char expected[PATH_MAX];
    cr_assert_not_null(realpath(path, expected));
    cr_assert_eq(loaded_runtimes(), 1);
    cr_assert_str_eq(loaded_runtime, expected);
}

static hipkv_status describe(void) {
    return hipkv_get_device_info(&HIPKV_INIT(hipkv_device_info));
}

/* The host never reads device memory, so any address serves. */
static hipkv_status write_rows(void *stream) {
    void *const memory = (void *)0x10000;
    const hipkv_cache cache = HIPKV_MAKE(hipkv_cache, .data = memory, .dtype = HIPKV_BF16,
                                         .page_size = 64, .num_pages = 16, .nope_dim = 512);
    return hipkv_mla_set(&HIPKV_MAKE(hipkv_mla_set_args, .cache = &cache,
                                     .slots = hipkv_tensor_1d(memory, HIPKV_INT32, 100),
                                     .nope = hipkv_tensor_2d(memory, HIPKV_BF16, 100, 512)),
                         &HIPKV_MAKE(hipkv_launch, .stream = stream));
}

TestSuite(mock, .fini = remove_rocm);

Test(mock, describes_the_device) {
    load_mock();
    hipkv_device_info info = HIPKV_INIT(hipkv_device_info);
    cr_assert_eq(hipkv_get_device_info(&info), HIPKV_SUCCESS, "%s", hipkv_last_error());
    cr_assert_str_eq(info.name, "Mock Instinct");
    cr_assert_str_eq(info.architecture, "gfx942");
    cr_assert_eq(info.compute_units, 304);
    cr_assert_eq(info.wave_size, 64);
    cr_assert_eq(info.shared_memory_bytes, 65536);
    cr_assert_eq(info.runtime_version, 12345);
}

Test(mock, registers_kernels_once_at_the_first_launch) {
    const mock_state *mock = load_mock();
    cr_assert_eq(describe(), HIPKV_SUCCESS);
    cr_assert_eq(mock->binaries, 0);

    int stream;
    cr_assert_eq(write_rows(&stream), HIPKV_SUCCESS, "%s", hipkv_last_error());
    cr_assert_eq(mock->launches, 1);
    cr_assert(strstr(mock->launched_kernel, "mla_copyILb1E"), "%s", mock->launched_kernel);
    cr_assert(mock->blocks > 0 && mock->threads > 0 && mock->threads % 64 == 0);
    cr_assert_eq(mock->stream, &stream);

    const mock_state before = *mock;
    cr_assert_eq(write_rows(NULL), HIPKV_SUCCESS);
    cr_assert_eq(mock->launches, 2);
    cr_assert(mock->binaries == before.binaries && mock->kernels == before.kernels);
}

Test(mock, an_unknown_chip_has_its_own_status) {
    mock_state *mock = load_mock();
    mock->architecture = "gfx906:xnack-";
    ASSERT_ERROR(write_rows(NULL), HIPKV_ERROR_NO_CODE_FOR_DEVICE, "is gfx906; this build has gfx");
    cr_assert(mock->binaries == 0 && mock->launches == 0);
}

Test(mock, a_refused_launch_is_reported) {
    load_mock()->launch_error = 719;
    ASSERT_ERROR(write_rows(NULL), HIPKV_ERROR_RUNTIME, "the mock refuses");
}

Test(mock, tells_kinds_of_memory_apart) {
    mock_state *mock = load_mock();
    mock->memory_device = 1;
    ASSERT_ERROR(write_rows(NULL), HIPKV_ERROR_WRONG_DEVICE, "on device 1");
    mock->memory_device = -1;
    cr_assert_eq(write_rows(NULL), HIPKV_SUCCESS, "%s", hipkv_last_error());
    mock->memory_device = -2;
    (void)write_rows(NULL);
    cr_assert_eq(mock->pending_error, 0);
}

Test(mock, rocm_path_beats_the_systems_runtime) {
    install_rocm(runtime_path());
    cr_assert_eq(loaded_runtimes(), 0);
    cr_assert_eq(write_rows(NULL), HIPKV_SUCCESS, "%s", hipkv_last_error());
    assert_only_runtime(runtime_path());
}

TestSuite(real, .fini = remove_rocm);

/* Error 100 comes from a runtime; without one, the library makes up error 35. */
static void assert_runtime_finds_no_device(void) {
    ASSERT_ERROR(describe(), HIPKV_ERROR_NO_DEVICE, "(error 100)");
    ASSERT_ERROR(write_rows(NULL), HIPKV_ERROR_NO_DEVICE, "no device");
    assert_only_runtime(runtime_path());
}

Test(real, is_found_through_rocm_path) {
    install_rocm(runtime_path());
    cr_assert_eq(loaded_runtimes(), 0);
    assert_runtime_finds_no_device();
}

Test(real, once_loaded_beats_rocm_path) {
    load(runtime_path());
    install_rocm(MOCK_RUNTIME);
    assert_runtime_finds_no_device();
}

Test(real, yields_to_a_loaded_runtime) {
    const mock_state *mock = dlsym(load(MOCK_RUNTIME), "mock");
    install_rocm(runtime_path());
    cr_assert_eq(write_rows(NULL), HIPKV_SUCCESS, "%s", hipkv_last_error());
    cr_assert_eq(mock->launches, 1);
    assert_only_runtime(MOCK_RUNTIME);
}
