/* Cost tables: which are refused, what they change, and what they cannot. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "attention_check.h"
#include "harness/dense_samples.h"
#include "harness/probe.h"
#include "ops/attention/cost_file.h"
#include "ops/attention/tuning.h"
#include "temporary_file.h"

TestSuite(cost_table, .fini = mirror_free_all);

static char text[1 << 16];

static const char *table_path(void) {
    static const char *path;
    return path = path ? path : temporary_file();
}

static hipkv_status load_bytes(const char *bytes, size_t size) {
    FILE *file = fopen(table_path(), "w");
    cr_assert_eq(fwrite(bytes, 1, size, file), size);
    fclose(file);
    return hipkv_load_cost_table(table_path());
}

/* Fills `text` too. */
static void write_table(const hk_costs *costs) {
    FILE *file = fopen(table_path(), "w");
    hipkv_private_write_costs(file, costs);
    fclose(file);
    read_text(table_path(), text, sizeof text);
}

static void load(const hk_costs *costs) {
    write_table(costs);
    ASSERT_SUCCESS(hipkv_load_cost_table(table_path()));
}

static hk_costs used_everywhere(void) {
    hk_costs costs = *hipkv_private_built_in_costs();
    for (int i = 0; i < HK_CALL_CLASSES; i++)
        costs.is_used_for[i] = true;
    return costs;
}

static const char *kernel_for(int heads, uint32_t flags) {
    attention_sample sample;
    describe(&sample, 1000, heads, 2048, KEYS_DENSE);
    sample.args.flags = flags;
    return plan_of(&sample.args).kernel;
}

static hk_costs against(const char *variant) {
    hk_costs costs = used_everywhere();
    for (int i = 0; i < costs.num_kernels; i++)
        if (strcmp(costs.kernels[i].kernel->kernel.name, variant) == 0)
            costs.kernels[i].key_ns = HK_KEY_NS_RANGE.most;
    return costs;
}

static const char *path_in_use(void) {
    const char *path = "unset";
    ASSERT_SUCCESS(hipkv_get_cost_table_path(&path));
    return path;
}

Test(cost_table, a_table_changes_the_choice_only_in_its_classes_of_calls) {
    const char *usual = kernel_for(16, 0),
               *invariant = kernel_for(16, HIPKV_SPARSE_MLA_BATCH_INVARIANT);
    cr_assert_null(path_in_use());
    hk_costs costs = against(usual);
    load(&costs);
    cr_assert_str_eq(path_in_use(), table_path());
    cr_assert_str_neq(kernel_for(16, 0), usual);
    ASSERT_SUCCESS(hipkv_load_cost_table(NULL));
    cr_assert_null(path_in_use());
    cr_assert_str_eq(kernel_for(16, 0), usual);

    costs.is_used_for[0] = false;
    load(&costs);
    cr_assert_str_eq(kernel_for(16, 0), usual);
    costs = against(invariant);
    load(&costs);
    cr_assert_str_eq(kernel_for(16, HIPKV_SPARSE_MLA_BATCH_INVARIANT), invariant);
}

static hk_costs costs_in_use(void) {
    hk_attention_trace trace;
    hipkv_private_trace_attention(&trace);
    kernel_for(16, 0);
    hipkv_private_trace_attention(NULL);
    return *trace.choice.costs;
}

Test(cost_table, lines_may_have_any_order_comments_and_blanks) {
    hk_costs costs = used_everywhere();
    costs.combine_ns = 1234.5F;
    for (int i = 0; i < costs.num_kernels; i++)
        costs.kernels[i].key_ns = 0.125F * (float)(i + 1);
    write_table(&costs);
    static char reversed[2 * sizeof text] = "# a: b\n\n";
    size_t size = strlen(reversed);
    for (char *end = NULL; (end = strrchr(text, '\n'));) {
        *end = '\0';
        const char *line = strrchr(text, '\n');
        size += (size_t)snprintf(reversed + size, sizeof reversed - size, " %s \r\n",
                                 line ? line + 1 : text);
    }
    ASSERT_SUCCESS(load_bytes(reversed, size));
    const hk_costs loaded = costs_in_use();
    cr_assert_eq(loaded.combine_ns, costs.combine_ns);
    for (int i = 0; i < costs.num_kernels; i++)
        cr_assert_eq(loaded.kernels[i].key_ns, costs.kernels[i].key_ns);
}

/* `text`, with another line in place of the first that has `part`. */
static hipkv_status load_changed(const char *part, const char *line) {
    static char changed[sizeof text + 1024];
    const char *start = strstr(text, part), *end = strchr(start, '\n');
    while (start > text && start[-1] != '\n')
        start--;
    return load_bytes(changed, (size_t)snprintf(changed, sizeof changed, "%.*s%s%s",
                                                (int)(start - text), text, line, end));
}

Test(cost_table, a_refused_table_names_the_cause_and_changes_nothing) {
    const hk_costs costs = against(kernel_for(16, 0));
    load(&costs);
    const char *chosen = kernel_for(16, 0);
    const hk_costs other = used_everywhere();
    write_table(&other);
    const char *const changes[][3] = {
        {"hipkv cost table", "hipkv cost table: 2", ":1: hipkv cost table is \"2\""},
        {"device:", "device: Another GPU", ":2: device is \"Another GPU\"; expected"},
        {"architecture:", "architecture: gfx803", "architecture is \"gfx803\""},
        {"target:", "target: SM70", "target is \"SM70\""},
        {"compute units:", "compute units: 3", "compute units is \"3\""},
        {"device:", "", "lacks \"device\""},
        {"sparse_mla_plain", "", "lacks \"sparse_mla_plain"},
        {"sparse_mla_plain", "sparse_mla_new key_ns: 1", "no cost or kernel of this build"},
        {"combine_ns", "block_ns: 1", "\"block_ns\" is repeated"},
        {"combine_ns", "combine_ns 1", "expected a label, a colon and a value"},
        {"use for", "use for 16-bit keys, 1 to 16 heads: 1", "expected yes or no"}};
    for (int i = 0; i < COUNT_OF(changes); i++)
        ASSERT_REFUSED(HIPKV_ERROR_ARGUMENT, changes[i][2],
                       load_changed(changes[i][0], changes[i][1]));
    char line[512];
    FOR_EACH (const char *, number, "", "0", "0.124", "10000.01", "-1", "nan", "inf", "1e3", "0x10",
              "1,5", "1.2.3", ".", "1 2", "%n") {
        snprintf(line, sizeof line, "unit_bytes_per_ns: %s", number);
        ASSERT_REFUSED(HIPKV_ERROR_ARGUMENT, "from 0.125 to 10000",
                       load_changed("unit_bytes", line));
    }
    snprintf(line, sizeof line, "combine_ns: 9.%0400d", 0);
    ASSERT_REFUSED(HIPKV_ERROR_ARGUMENT, "from 0.000 to 1000000", load_changed("combine_ns", line));

    for (size_t cut = 1; cut <= strlen(text); cut += cut / 2 + 1)
        ASSERT_REFUSED(HIPKV_ERROR_ARGUMENT, "cut short", load_bytes(text, strlen(text) - cut));
    ASSERT_REFUSED(HIPKV_ERROR_ARGUMENT, "expected a text", load_bytes(text, strlen(text) + 1));
    ASSERT_REFUSED(HIPKV_ERROR_ARGUMENT, "expected a text", hipkv_load_cost_table("/dev/zero"));
    FOR_EACH (const char *, path, "", "/", "/dev/null/table")
        ASSERT_REFUSED(HIPKV_ERROR_ARGUMENT, "cannot be read", hipkv_load_cost_table(path));
    ASSERT_REFUSED(HIPKV_ERROR_ARGUMENT, "path is null", hipkv_get_cost_table_path(NULL));
    cr_assert_str_eq(kernel_for(16, 0), chosen);
}

Test(cost_table, a_refused_variable_fails_attention_until_costs_are_loaded) {
    setenv("HIPKV_COST_TABLE", "/dev/null/table", true);
    MAKE_SAMPLE(sample, .rows = 1, .heads = 1, .keys = 1);
    hipkv_plan plan = HIPKV_INIT(hipkv_plan);
    FOR_EACH (uint32_t, flags, 0, HIPKV_KEYS_SHARED) {
        sample.keys.flags = flags;
        ASSERT_REFUSED(HIPKV_ERROR_ARGUMENT,
                       "HIPKV_COST_TABLE is refused: /dev/null/table: it cannot be read",
                       hipkv_sparse_mla(&sample.args, &HIPKV_MAKE(hipkv_launch, .plan = &plan)));
    }
    ASSERT_SUCCESS(hipkv_load_cost_table(NULL));
    ASSERT_ATTENDS(&sample);
}

/* Either end of the range, or anywhere in it. */
static float draw(hk_cost_range range) {
    const int64_t kind = random_below(4);
    const double between = pow(range.most, (double)random_below(1000) / 1000);
    return kind == 0 ? range.least : kind == 1 ? range.most : (float)between;
}

static void load_random_table(void) {
    hk_costs costs = used_everywhere();
    FOR_EACH (float *, ns, &costs.block_ns, &costs.block_head_ns, &costs.combine_ns)
        *ns = random_below(2) ? 0 : draw(HK_OVERHEAD_NS_RANGE);
    costs.unit_bytes_per_ns = draw(HK_BYTES_PER_NS_RANGE);
    for (int i = 0; i < costs.num_kernels; i++) {
        costs.kernels[i].key_ns = draw(HK_KEY_NS_RANGE);
        costs.kernels[i].start_ns = random_below(2) ? 0 : draw(HK_OVERHEAD_NS_RANGE);
    }
    load(&costs);
}

Test(cost_table, no_table_changes_a_workspace_or_leaves_a_call_without_a_kernel) {
    for (int table = 0; table < 100; table++) {
        attention_sample sample;
        describe(&sample, 1 + random_below(INT64_C(1) << random_below(24)),
                 1 + (int)random_below(256), 1 + (int)random_below(1 << random_below(24)),
                 (key_form)random_below(KEYS_RAGGED));
        sample.keys.flags = random_below(2) ? HIPKV_KEYS_SHARED : 0;
        ASSERT_SUCCESS(hipkv_load_cost_table(NULL));
        const size_t bytes = plan_of(&sample.args).workspace_bytes;
        load_random_table();
        cr_assert_eq(plan_of(&sample.args).workspace_bytes, bytes);
        cr_assert_str_neq(plan_of(&sample.args).kernel, "sparse_mla_plain");
    }
}

/* The workspace is sized before any table is loaded. */
Test(cost_table, no_table_makes_a_result_wrong) {
    const int tables = has_small_sizes() ? 3 : 20, keys = has_small_sizes() ? 200 : 700;
    /* One row more than the emulator, or the GPU, has compute units. */
    const int rows = has_small_sizes() ? 9 : current_device().compute_units + 1;
    FOR_EACH (
        attention_shape, shape, {.rows = 1, .heads = 20, .rope_dim = 64},
        {.rows = rows, .heads = 2, .format = HIPKV_FORMAT_DEEPSEEK_V32},
        {.rows = 3, .heads = 5, .form = KEYS_RAGGED, .format = HIPKV_FORMAT_DEEPSEEK_V4},
        {.rows = 3, .heads = 3, .form = KEYS_WITH_LENGTHS, .cache_dtype = HIPKV_FP8_E5M2},
        {.rows = 2, .heads = 8, .has_fp8_products = true},
        {.rows = 5, .heads = 4, .overlap_percent = 90, .dtype = HIPKV_FP16, .nope_dim = 256}) {
        attention_sample sample;
        shape.keys = keys;
        make_attention_sample(&sample, shape);
        ASSERT_SUCCESS(hipkv_load_cost_table(NULL));
        ASSERT_NONE(add_sparse_mla_workspace(&sample.args, &sample.launch));
        const void *workspace = sample.launch.workspace;
        for (int table = 0; table < tables; table++) {
            load_random_table();
            ASSERT_ATTENDS(&sample);
        }
        cr_assert_eq(sample.launch.workspace, workspace);
        mirror_free_all();
    }
    dense_sample dense;
    make_dense_sample(&dense, (dense_shape){{{keys, 3}, {40, 1}}, .queries = {.heads = 9}});
    for (int table = 0; table < tables; table++) {
        load_random_table();
        ASSERT_NONE(mirror_run_dense_mla(&dense.args, &dense.launch));
    }
}

Test(cost_table, no_table_changes_batch_invariant_bits) {
    GENERATE_SAMPLE(sample, .rows = 2, .heads = 4, .keys = 400);
    sample.args.flags = HIPKV_SPARSE_MLA_BATCH_INVARIANT;
    run_attention(&sample.args, &sample.launch);
    const uint64_t bits = row_digest(&sample.args, 0);
    for (int table = 0; table < 6; table++) {
        load_random_table();
        attention_slice slice;
        run_attention(slice_attention(&slice, &sample.args, 0, 1 + table % 2), &sample.launch);
        cr_assert_eq(row_digest(&sample.args, 0), bits);
    }
}

static atomic_bool has_loaded_all;

/* Returns null, or a kernel that neither of the two tables chooses. */
static void *plan_meanwhile(void *expected) {
    const char *const *kernels = (const char *const *)expected;
    while (!has_loaded_all) {
        const char *kernel = kernel_for(16, 0);
        if (kernel != kernels[0] && kernel != kernels[1])
            return (void *)kernel;
    }
    return NULL;
}

Test(cost_table, a_table_can_be_loaded_while_another_thread_plans) {
    const char *kernels[2] = {kernel_for(16, 0)};
    const hk_costs costs = against(kernels[0]);
    load(&costs);
    kernels[1] = kernel_for(16, 0);
    pthread_t thread = 0;
    cr_assert_eq(pthread_create(&thread, NULL, plan_meanwhile, (void *)kernels), 0);
    for (int i = 0; i < 400; i++)
        ASSERT_SUCCESS(hipkv_load_cost_table(i % 2 ? table_path() : NULL));
    has_loaded_all = true;
    void *stray = NULL;
    pthread_join(thread, &stray);
    ASSERT_NONE(stray);
}
