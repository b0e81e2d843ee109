/* The hipkv command, run as a user runs it. It lies beside this program. */
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"
#include "harness/probe.h"
#include "temporary_file.h"

static char output[1 << 16], errors[1 << 16];
static bool is_disk_full;

static void read_and_close(FILE *file, char *text, size_t capacity) {
    cr_assert_eq(fseek(file, 0, SEEK_SET), 0);
    text[fread(text, 1, capacity - 1, file)] = '\0';
    fclose(file);
}

/* Fills `output` and `errors`. The arguments are separated by spaces. */
static void run(int expected_status, const char *arguments) {
    char self[PATH_MAX] = "", path[PATH_MAX + 8], *argv[512] = {path};
    cr_assert_gt(readlink("/proc/self/exe", self, sizeof self - 1), 0);
    snprintf(path, sizeof path, "%s/hipkv", dirname(self));
    char *words = strdup(arguments), *rest = NULL;
    for (int i = 1; (argv[i] = strtok_r(i == 1 ? words : NULL, " ", &rest)); i++)
        cr_assert_lt(i + 1, COUNT_OF(argv));

    FILE *out = tmpfile(), *err = tmpfile();
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, fileno(out), STDOUT_FILENO);
    if (is_disk_full)
        posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/full", O_WRONLY, 0);
    posix_spawn_file_actions_adddup2(&actions, fileno(err), STDERR_FILENO);
    pid_t child = 0;
    int status = 0;
    cr_assert_eq(posix_spawn(&child, path, &actions, NULL, argv, environ), 0, "no %s", path);
    cr_assert_eq(waitpid(child, &status, 0), child);
    posix_spawn_file_actions_destroy(&actions);
    free(words);
    read_and_close(out, output, sizeof output);
    read_and_close(err, errors, sizeof errors);
    cr_assert(WIFEXITED(status) && WEXITSTATUS(status) == expected_status,
              "hipkv %s: status %#x\n%s%s", arguments, status, output, errors);
}

static int count(const char *text, const char *fragment) {
    int found = 0;
    for (; (text = strstr(text, fragment)); text++)
        found++;
    return found;
}

#define ASSERT_HAS(text, fragment)                                                                 \
    cr_assert(count(text, fragment), "no '%s' in:\n%s", fragment, text)

Test(command, every_command_has_help) {
    FOR_EACH (const char *, line, "--help", "info --help", "demo -h", "selftest --help",
              "bench --help", "tune --help") {
        run(0, line);
        ASSERT_HAS(output, "usage: hipkv");
        cr_assert_str_empty(errors);
    }
    run(0, "--version");
    ASSERT_HAS(output, hipkv_version());
}

Test(command, a_wrong_command_line_is_named_and_runs_nothing) {
    const char *const mistakes[][2] = {
        {"", "usage: hipkv"},
        {"bensh", "unknown command 'bensh'"},
        {"info more", "unexpected argument 'more'"},
        {"bench --jso", "unknown option '--jso'"},
        {"bench --json=1", "--json takes no value"},
        {"bench --splits", "--splits needs a value"},
        {"bench --splits 2x", "--splits is '2x'"},
        {"bench --sweep --variant=sparse_mla_plain", "exclude each other"},
        {"bench decode/bf16-576/h0/b1", "is no case"},
        {"bench decode/bf16-576/h16/b99999999999", "is no case"},
        {"selftest nothing", "no check has 'nothing'"},
        {"tune --seconds 0", "expected 1 to 86400"},
        {"tune --report same --table same", "the same file"},
        {"demo --heads 129", "expected 1 to 128"},
        {"demo --model gpt", "no model 'gpt'"},
        {"demo --format fp4", "no format 'fp4'"},
        {"demo --format dsv4-584", "dsv4-584 holds rows of 448 + 64"}};
    for (int i = 0; i < COUNT_OF(mistakes); i++) {
        run(2, mistakes[i][0]);
        ASSERT_HAS(errors, mistakes[i][1]);
        cr_assert_str_empty(output);
    }
}

Test(command, output_that_cannot_be_written_is_a_failure) {
    is_disk_full = true;
    FOR_EACH (const char *, line, "--version", "demo --help", "info", "selftest loads",
              "bench --list", "bench --json mla_get/bf16/n4") {
        run(1, line);
        ASSERT_HAS(errors, "the output could not be written");
    }
}

Test(command, info_and_selftest_report_the_machine) {
    run(0, "info");
    for (int i = 0; hipkv_sparse_mla_variant(i); i++)
        ASSERT_HAS(output, hipkv_sparse_mla_variant(i));
    run(0, "selftest threads_and_waves");
    ASSERT_HAS(output, hipkv_architectures());
    ASSERT_HAS(output, "1 of 1 checks passed");
}

Test(command, the_demo_passes_for_every_model_and_format) {
    FOR_EACH (const char *, layer, "glm-5.3-flash --format fp8-fnuz", "GLM-5 --format fp16",
              "glm-5 --format fp8-e5m2 --variant sparse_mla_plain", "deepseek-v3.2", "deepseek-v4",
              "deepseek-v4 --format fp8", "deepseek-v4.1", "glm-5.3-flash --format glm-528") {
        char line[256];
        snprintf(line, sizeof line, "demo --heads 3 --sequences 2 --length 40 --steps 5 --model %s",
                 layer);
        run(0, line);
        ASSERT_HAS(output, "allowed: ok");
        cr_assert_eq(count(output, "times mean nothing"), runs_on_cpu());
    }
}

Test(command, the_soak_starts_over_and_repeats_every_step) {
    run(0, "demo --heads 2 --sequences 2 --length 20 --steps 5 --soak 8");
    ASSERT_HAS(output, "0 of 8 replays differ");
    ASSERT_HAS(output, "allowed: ok");
}

Test(command, bench_prints_one_checked_object_for_each_case_and_variant) {
    int variants = 0;
    while (hipkv_sparse_mla_variant(variants))
        variants++;
    run(0, "bench --json --sweep decode/dsv4-584/h3/b2 decode/fp8-512/h5/b3/k20/mixed "
           "mla_set/bf16/n4");
    const int lines = 2 * (variants - 1) + 1;
    FOR_EACH (const char *, field, "}\n", "{\"case\": \"",
              "\"us\": ", "\"floor_us\": ", "\"rel_error\": ", "\"device\": \"")
        cr_assert_eq(count(output, field), lines, "%s in:\n%s", field, output);
    ASSERT_HAS(output, hipkv_sparse_mla_variant(0));
    ASSERT_HAS(errors, "[3/3] mla_set/bf16/n4");
}

Test(command, bench_goes_on_after_a_case_that_fails) {
    run(1, "bench --variant none decode/bf16-512/h257/b1 decode/bf16-512/h1/b1 mla_get/bf16/n4");
    ASSERT_HAS(errors, "at most 256 heads");
    ASSERT_HAS(errors, "variant is \"none\"");
    ASSERT_HAS(errors, "2 of 3 cases failed");
    ASSERT_HAS(output, "mla_get/bf16/n4");
}

/* Shrunken, the first case would be within the limit. */
Test(command, bench_shrinks_only_the_cases_that_are_not_named_in_full) {
    setenv("HIPKV_TEST_SIZES", "small", true);
    run(1, "bench --no-floor decode/bf16-512/h1/b1/k32769");
    ASSERT_HAS(errors, "32768 keys a row");
    run(0, "bench --no-floor h16/b128/k1024/mix");
    setenv("HIPKV_TEST_SIZES", "tiny", true);
    run(1, "bench mla_get/bf16/n4");
    ASSERT_HAS(errors, "expected small or full");
}

static char report[1 << 16];

/* Fills `report` too, and returns the table's path. */
static const char *run_tune(int expected_status, const char *options) {
    setenv("HIPKV_TEST_SIZES", "small", true);
    const char *report_path = temporary_file(), *table = temporary_file();
    char line[256];
    snprintf(line, sizeof line, "tune --report %s --table %s %s", report_path, table, options);
    run(expected_status, line);
    read_text(report_path, report, sizeof report);
    return table;
}

Test(command, tune_writes_a_report_and_a_table_that_loads) {
    setenv("HIPKV_COST_TABLE", "/dev/null", true);
    run(1, "info");
    ASSERT_HAS(errors, "HIPKV_COST_TABLE is refused: /dev/null: it lacks");

    const char *table = run_tune(0, "--selftest loads");
    FOR_EACH (const char *, part, current_device().name, "1 of 1 checks passed",
              " 0:", " 2:", "the model errs by", " unseen ", "built in: too few cases ran")
        ASSERT_HAS(report, part);
    ASSERT_HAS(output, report);
    static char text[1 << 16];
    read_text(table, text, sizeof text);
    ASSERT_HAS(report, text);
    cr_assert_eq(count(text, ": yes\n"), 0);

    setenv("HIPKV_COST_TABLE", table, true);
    run(0, "info");
    ASSERT_HAS(output, table);
    unsetenv("HIPKV_COST_TABLE");
    run(0, "info");
    ASSERT_HAS(output, "costs    built in");
}

Test(command, tune_leaves_a_report_and_no_table_if_selftest_fails) {
    setenv("HIPKV_TEST_SHARED_KIB", "1", true);
    const char *table = run_tune(1, "--selftest topk");
    ASSERT_HAS(report, "0 of 1 checks passed");
    ASSERT_HAS(report, "no table was written, because selftest failed");
    read_text(table, report, sizeof report);
    cr_assert_str_empty(report);
}

Test(command, tune_names_a_file_that_it_cannot_write) {
    run(1, "tune --report /dev/null/report");
    ASSERT_HAS(errors, "/dev/null/report cannot be written");
    run_tune(1, "--selftest loads --table /dev/full");
    ASSERT_HAS(report, "/dev/full cannot be written");
}

Test(command, every_case_of_tune_is_one_of_bench) {
    run(0, "tune --list");
    cr_assert_gt(count(output, "\n"), 200);
    static char line[sizeof output + 16];
    snprintf(line, sizeof line, "bench --list %s", output);
    for (char *end = line; (end = strchr(end, '\n'));)
        *end = ' ';
    run(0, line);
}
