/* How the AMD library finds and calls its runtime. Each test is a process, so each binds afresh.
 * HIPKV_TEST_RUNTIME names a libamdhip64.so.N: a real one for the suite `real`, and for the suite
 * `mock`, another than this build's. */
#include <criterion/criterion.h>
#include <criterion/parameterized.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <hipkv/hipkv.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include "mock_runtime.h"
#include "params/attention/attention.h"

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

typedef struct code_object {
    const char *bytes;
    size_t size;
} code_object;

/* As a runtime does it: by the id of the bundle's entry, of which there must be just one. */
static code_object find_code(const char *bundle, const char *chip) {
    code_object found = {0};
    uint64_t count, entry[3]; /* offset, size, and the length of the id */
    memcpy(&count, bundle + 24, sizeof count);
    for (const char *at = bundle + 32; count--; at += sizeof entry + entry[2]) {
        memcpy(entry, at, sizeof entry);
        const char *id_end = at + sizeof entry + entry[2];
        if (memcmp(id_end - strlen(chip), chip, strlen(chip)) == 0) {
            cr_assert_null(found.bytes, "%s has two entries", chip);
            found = (code_object){bundle + entry[0], entry[1]};
        }
    }
    cr_assert_not_null(found.bytes, "%s has no entry", chip);
    return found;
}

/* From LLVM's AMDGPUUsage, and not from the table under test. */
typedef struct chip {
    char name[8], code_of[8];
    uint32_t elf_machine;
    hipkv_dtype fp8;
} chip;
static chip chips[] = {
    {"gfx90a", "gfx90a", 0x3f, HIPKV_FP8_E4M3},   {"gfx942", "gfx942", 0x4c, HIPKV_FP8_E4M3_FNUZ},
    {"gfx950", "gfx950", 0x4f, HIPKV_FP8_E4M3},   {"gfx1100", "gfx1100", 0x41, HIPKV_FP8_E4M3},
    {"gfx1101", "gfx1100", 0x46, HIPKV_FP8_E4M3}, {"gfx1102", "gfx1100", 0x47, HIPKV_FP8_E4M3},
    {"gfx1103", "gfx1100", 0x44, HIPKV_FP8_E4M3}, {"gfx1150", "gfx1100", 0x43, HIPKV_FP8_E4M3},
    {"gfx1151", "gfx1100", 0x4a, HIPKV_FP8_E4M3}, {"gfx1152", "gfx1100", 0x55, HIPKV_FP8_E4M3},
    {"gfx1153", "gfx1100", 0x58, HIPKV_FP8_E4M3}, {"gfx1154", "gfx1100", 0x57, HIPKV_FP8_E4M3},
    {"gfx1200", "gfx1201", 0x48, HIPKV_FP8_E4M3}, {"gfx1201", "gfx1201", 0x4e, HIPKV_FP8_E4M3}};
enum { NUM_CHIPS = sizeof chips / sizeof *chips };

/* Each binary has that other chip's code under this chip's labels, and with no other change. */
static void assert_has_code(const mock_state *mock, const char *name) {
    const chip *c = chips;
    while (strcmp(c->name, name) != 0)
        c++;
    char label[32];
    snprintf(label, sizeof label, "amdgcn-amd-amdhsa--%s", name);
    cr_assert_gt(mock->binaries, 0);
    for (int i = 0; i < mock->binaries; i++) {
        const code_object code = find_code(mock->bundles[i], name);
        const code_object original = find_code(mock->bundles[i], c->code_of);
        const Elf64_Ehdr *header = (const Elf64_Ehdr *)code.bytes;
        cr_assert((uintptr_t)header % 4096 == 0 && code.size == original.size);
        cr_assert_eq(header->e_flags & 0xFF, c->elf_machine);
        cr_assert_eq(header->e_ident[EI_ABIVERSION], 2, "ROCm 5.2 to 7 all load version 4");
        cr_assert_not_null(memmem(code.bytes, code.size, label, strlen(label)));
        int changed = 0, expected = strcmp(name, c->code_of) != 0;
        for (size_t at = 0; at < code.size; at++)
            changed += code.bytes[at] != original.bytes[at];
        for (size_t at = 0; at < sizeof c->name; at++)
            expected += c->name[at] != c->code_of[at];
        cr_assert_eq(changed, expected);
    }
}

ParameterizedTestParameters(mock, each_chip_gets_its_code) {
    return cr_make_param_array(chip, chips, NUM_CHIPS);
}

/* An old compiler leaves out the chips that it does not know. */
ParameterizedTest(chip *c, mock, each_chip_gets_its_code) {
    mock_state *mock = load_mock();
    mock->architecture = c->name;
    if (!strstr(hipkv_architectures(), c->code_of)) {
        ASSERT_ERROR(write_rows(NULL), HIPKV_ERROR_NO_CODE_FOR_DEVICE, c->name);
        return;
    }
    cr_assert_eq(write_rows(NULL), HIPKV_SUCCESS, "%s", hipkv_last_error());
    assert_has_code(mock, c->name);
    hipkv_device_info info = HIPKV_INIT(hipkv_device_info);
    cr_assert(hipkv_get_device_info(&info) == HIPKV_SUCCESS && info.fp8_dtype == c->fp8);
    cr_assert_str_eq(info.architecture, c->name);
}

Test(mock, an_integrated_gpu_and_a_radeon_both_get_code) {
    mock_state *mock = load_mock();
    mock->architecture = "gfx1103";
    mock->second_architecture = "gfx1102";
    cr_assert_eq(write_rows(NULL), HIPKV_SUCCESS, "%s", hipkv_last_error());
    assert_has_code(mock, "gfx1103");
    assert_has_code(mock, "gfx1102");
}

Test(mock, two_cards_of_one_chip_share_an_entry) {
    mock_state *mock = load_mock();
    mock->architecture = mock->second_architecture = "gfx1101";
    cr_assert_eq(write_rows(NULL), HIPKV_SUCCESS, "%s", hipkv_last_error());
    assert_has_code(mock, "gfx1101");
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

/* A copy of the mock in a file of its own, as a wheel bundles one. */
static mock_state *load_second_mock(void) {
    char path[] = "/tmp/libamdhip64-XXXXXX";
    const int from = open(runtime_path(), O_RDONLY), to = mkstemp(path);
    cr_assert(from >= 0 && to >= 0 && sendfile(to, from, NULL, INT_MAX) > 0);
    close(from);
    close(to);
    mock_state *mock = dlsym(load(path), "mock");
    unlink(path);
    return mock;
}

Test(mock, a_framework_that_loads_after_a_query_gets_the_launches) {
    install_rocm(runtime_path());
    cr_assert_eq(describe(), HIPKV_SUCCESS, "%s", hipkv_last_error());
    mock_state *framework = load_second_mock();
    framework->compute_units = 228;
    cr_assert_eq(write_rows(NULL), HIPKV_SUCCESS, "%s", hipkv_last_error());
    cr_assert(framework->launches == 1 && load_mock()->launches == 0);
    hipkv_device_info info = HIPKV_INIT(hipkv_device_info);
    cr_assert(hipkv_get_device_info(&info) == HIPKV_SUCCESS && info.compute_units == 228);
}

Test(mock, memory_of_a_copy_that_loads_after_a_launch_is_refused) {
    install_rocm(runtime_path());
    cr_assert_eq(write_rows(NULL), HIPKV_SUCCESS, "%s", hipkv_last_error());
    mock_state *late = load_second_mock();
    ASSERT_ERROR(write_rows(NULL), HIPKV_ERROR_RUNTIME, "second HIP runtime, /tmp/libamdhip64-");
    late->memory_device = -2;
    cr_assert_eq(write_rows(NULL), HIPKV_SUCCESS, "%s", hipkv_last_error());
    cr_assert(late->launches == 0 && late->pending_error == 0 && load_mock()->launches == 2);
}

Test(mock, of_two_loaded_copies_the_first_serves_its_own_memory_only) {
    mock_state *first = load_mock(), *second = load_second_mock();
    cr_assert_eq(write_rows(NULL), HIPKV_SUCCESS, "%s", hipkv_last_error());
    first->memory_device = -2;
    ASSERT_ERROR(write_rows(NULL), HIPKV_ERROR_RUNTIME, "second HIP runtime");
    cr_assert(first->launches == 1 && second->launches == 0);
}

/* The tests' own dlopen comes before the C library's, and can hide the machine's runtimes. */
static bool hides_system_runtimes;

__attribute__((visibility("default"))) void *dlopen(const char *file, int mode) {
    void *(*next)(const char *, int);
    *(void **)&next = dlsym(RTLD_NEXT, "dlopen");
    const bool is_hidden =
        hides_system_runtimes && file && (*file != '/' || strstr(file, "/opt/rocm"));
    return is_hidden ? NULL : next(file, mode);
}

Test(mock, a_miss_is_not_remembered) {
    hides_system_runtimes = true;
    ASSERT_ERROR(describe(), HIPKV_ERROR_NO_DEVICE, "no HIP runtime: install ROCm");
    install_rocm(runtime_path());
    cr_assert_eq(write_rows(NULL), HIPKV_SUCCESS, "%s", hipkv_last_error());
}

static hipkv_status describe_with_broken_rocm(void) {
    char folder[] = "/tmp/hipkv-broken-XXXXXX", broken[sizeof folder + 32];
    snprintf(broken, sizeof broken, "%s/libamdhip64.so.6", mkdtemp(folder));
    close(creat(broken, 0644));
    install_rocm(broken);
    const hipkv_status status = describe();
    unlink(broken);
    rmdir(folder);
    return status;
}

Test(mock, a_runtime_that_does_not_load_is_named_with_the_reason) {
    hides_system_runtimes = true;
    ASSERT_ERROR(describe_with_broken_rocm(), HIPKV_ERROR_NO_DEVICE,
                 "libamdhip64.so.6 does not load: ");
    cr_assert(strstr(hipkv_last_error(), "file too short"), "%s", hipkv_last_error());
    const mock_state *mock = load_mock();
    cr_assert(write_rows(NULL) == HIPKV_SUCCESS && mock->launches == 1);
}

Test(mock, a_visible_device_without_code_is_blamed_for_a_failed_launch) {
    mock_state *mock = load_mock();
    mock->launch_error = 98; /* invalid device function */
    ASSERT_ERROR(write_rows(NULL), HIPKV_ERROR_RUNTIME, "the mock refuses");
    mock->second_architecture = "gfx1036";
    ASSERT_ERROR(write_rows(NULL), HIPKV_ERROR_RUNTIME, "Device 1, Mock Instinct, is gfx1036");
    mock->launch_error = 719;
    ASSERT_ERROR(write_rows(NULL), HIPKV_ERROR_RUNTIME, "the mock refuses");
}

Test(mock, a_visible_device_without_code_is_blamed_for_a_failed_registration) {
    mock_state *mock = load_mock();
    mock->second_architecture = "gfx1036";
    mock->refuses_binaries = true;
    ASSERT_ERROR(write_rows(NULL), HIPKV_ERROR_RUNTIME, "HIP_VISIBLE_DEVICES (error 303)");
}

/* What the attention kernel is told for rows of 2,048 keys and 16 heads. */
static hk_schedule schedule_of(mock_state *mock, int64_t rows) {
    void *const memory = (void *)0x10000;
    const hipkv_cache cache = HIPKV_MAKE(hipkv_cache, .data = memory, .dtype = HIPKV_BF16,
                                         .page_size = 64, .num_pages = 32, .nope_dim = 512);
    const hipkv_keys keys = HIPKV_MAKE(hipkv_keys, .cache = &cache,
                                       .slots = hipkv_tensor_2d(memory, HIPKV_INT32, rows, 2048));
    const hipkv_tensor heads = hipkv_tensor_3d(memory, HIPKV_BF16, rows, 16, 512);
    mock->keeps_argument_bytes = sizeof(hk_attention_params);
    const hipkv_status status = hipkv_sparse_mla(
        &HIPKV_MAKE(hipkv_sparse_mla_args, .keys = &keys, .q = heads, .out = heads,
                    .softmax_scale = 1, .variant = "sparse_mla_h16"),
        &HIPKV_MAKE(hipkv_launch, .workspace = memory, .workspace_bytes = 1 << 30));
    cr_assert(status == HIPKV_SUCCESS && !mock->pending_error, "%s", hipkv_last_error());
    return ((const hk_attention_params *)mock->argument)->schedule;
}

Test(mock, the_xcds_are_those_that_the_runtime_reports) {
    mock_state *mock = load_mock();
    mock->xcds = 4;
    cr_assert_eq(schedule_of(mock, 1000).xcds.value, 4);
}

Test(mock, an_mi300a_has_six_xcds_under_an_older_runtime) {
    mock_state *mock = load_mock();
    mock->compute_units = 228;
    const hk_schedule schedule = schedule_of(mock, 1000);
    cr_assert_eq(schedule.xcds.value, 6);
    cr_assert(schedule.ordered_blocks > 0 &&
              schedule.ordered_blocks % (6 << schedule.log2_xcd_run) == 0);
}

Test(mock, a_radeons_wgp_holds_two_blocks) {
    mock_state *mock = load_mock();
    mock->architecture = "gfx1100";
    mock->compute_units = 48;
    cr_assert_eq(schedule_of(mock, 8).divisor.value, 2 * 48 / 8);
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

/* Debian's runtime is on the loader's path, and serves in place of the broken one. */
Test(real, names_a_runtime_that_it_stands_in_for) {
    ASSERT_ERROR(describe_with_broken_rocm(), HIPKV_ERROR_NO_DEVICE,
                 "libamdhip64.so.6 does not load: ");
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
