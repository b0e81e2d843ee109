/* The compressor as DeepSeek runs it: d512 writes 584-byte rows, d128 indexer keys and dsv41 that
 * model's rows. Ratio 4 overlaps. In decode each of b requests ends a group, which is the slowest
 * step; prefill is the first t tokens of one. Each call has requests of its own. */
#include "tool/bench/bench.h"

enum { PAGE_SIZE = 64, STATE_PAGE_SIZE = 8, ROPE_DIM = 64, SAMPLES = 4 };

/* The tensors hold the rows, or requests, of all calls. */
typedef struct workload {
    hipkv_compress_args all;
    hipkv_cache cache;
    hipkv_block_table table;
    hipkv_norm norm;
    hipkv_rotation rotation;
    int64_t span;          /* the tokens of a softmax */
    int64_t first, tokens; /* of each request: the first new one, and how many */
    int64_t kept;          /* rows of state for each request */
} workload;

static const hipkv_compress_args *args_for_rows(workload *w, int64_t first, int64_t count,
                                                hipkv_compress_args *args) {
    *args = w->all;
    hipkv_tensor *tensors[] = {&args->values,      &args->gates,    &args->positions,
                               &args->state_slots, &args->requests, &args->slots};
    for (int i = 0; i < COUNT_OF(tensors); i++)
        if (tensors[i]->data)
            *tensors[i] = bench_rows(*tensors[i], first, count);
    w->rotation.positions = args->positions;
    return args;
}

/* As in vLLM, a row of state is a token's values and then its gates. */
static void make_state(bench_case *bench, workload *w, int64_t requests, bool is_paged) {
    hipkv_compress_args *all = &w->all;
    const int64_t columns = all->values.shape[1], size = is_paged ? STATE_PAGE_SIZE : w->kept;
    const int64_t pages = requests * w->kept / size;
    all->gates =
        generate_normal(BENCH_TENSOR(bench, HIPKV_FP32, all->values.shape[0], columns), 0, 1);
    if (all->ratio > 2)
        all->gate_bias = bench_download(
            generate_normal(BENCH_TENSOR(bench, HIPKV_FP32, all->ratio, columns), 0, 1));
    all->value_states =
        generate_normal(BENCH_TENSOR(bench, HIPKV_FP32, pages, size, 2 * columns), 0, 1);
    all->value_states.shape[2] = columns;
    all->gate_states = all->value_states;
    all->gate_states.data = device_element(&all->value_states, 0, 0, columns);
    if (!is_paged)
        return;
    const hipkv_tensor dealt =
        bench_download(generate_distinct(BENCH_TENSOR(bench, HIPKV_INT32, pages), pages, 1));
    w->table =
        HIPKV_MAKE(hipkv_block_table, .page_size = STATE_PAGE_SIZE,
                   .pages = hipkv_tensor_2d(dealt.data, HIPKV_INT32, requests, pages / requests));
    all->state_table = &w->table;
    all->requests = BENCH_TENSOR(bench, HIPKV_INT32, all->values.shape[0]);
}

static int64_t state_slot(const workload *w, int64_t request, int64_t position) {
    return w->all.state_table ? table_slot(&w->table, request, position, NULL, 0, 0)
                              : request * w->kept + position % w->kept;
}

static void make_indices(bench_case *bench, workload *w) {
    hipkv_compress_args *all = &w->all;
    const int64_t rows = all->values.shape[0];
    all->slots = bench_download(
        generate_distinct(BENCH_TENSOR(bench, HIPKV_INT64, rows), cache_slots(&w->cache), 1));
    all->positions = BENCH_TENSOR(bench, HIPKV_INT64, rows);
    all->state_slots = BENCH_TENSOR(bench, HIPKV_INT64, rows);
    for (int64_t row = 0; row < rows; row++) {
        const int64_t request = row / w->tokens, position = w->first + row % w->tokens;
        set_index(&all->positions, row, 0, position);
        set_index(&all->state_slots, row, 0, state_slot(w, request, position));
        if (all->requests.data)
            set_index(&all->requests, row, 0, request);
    }
    bench_upload(all->positions);
    bench_upload(all->state_slots);
    if (all->requests.data)
        bench_upload(all->requests);
}

/* The reference runs on the tokens of the group's softmax that the call had. */
static void check_group(bench_case *bench, workload *w, int64_t last_row) {
    const int64_t request = last_row / w->tokens, before = last_row % w->tokens;
    const int64_t count = before + 1 < w->span ? before + 1 : w->span;
    hipkv_compress_args args;
    args_for_rows(w, last_row + 1 - count, count, &args);
    bench_download(args.values);
    if (args.gates.data)
        bench_download(args.gates);
    for (int64_t position = 0; position < w->first; position++) {
        const int64_t slot = state_slot(w, request, position), size = args.value_states.shape[1];
        mirror_download(device_element(&args.value_states, slot / size, slot % size, 0),
                        2 * (size_t)args.values.shape[1] * sizeof(float));
    }
    reference_compress(&args, NULL);
    bench_compare_cache_row(bench, &w->cache, get_index(&args.slots, count - 1, 0));
}

static void time_compress(bench_case *bench, bool is_prefill) {
    const hipkv_format format =
        (hipkv_format[]){HIPKV_FORMAT_DEEPSEEK_V4, HIPKV_FORMAT_INDEXER, HIPKV_FORMAT_DEEPSEEK_V41,
                         HIPKV_FORMAT_DEEPSEEK_V41_FP4}[bench->values[0]];
    const bool is_key = format == HIPKV_FORMAT_INDEXER, is_paged = !bench->values[2];
    const int64_t ratio = (int64_t[]){1, 2, 4, 128}[bench->values[1]];
    const int64_t width = is_key ? HIPKV_INDEXER_DIM : 512, groups = ratio == 4 ? 2 : 1;
    const int64_t rows = bench_shrink(bench, bench->values[3], is_prefill ? ratio + 8 : 2);
    workload w = {.span = groups * ratio, .tokens = is_prefill ? rows : 1};
    if (is_prefill && rows < ratio)
        bench_fail(bench, "%lld tokens end no group", (long long)rows);
    w.first = is_prefill ? 0 : w.span - 1;
    const int64_t length = w.first + w.tokens;
    w.kept = is_paged ? ((length - 1) / STATE_PAGE_SIZE + 1) * STATE_PAGE_SIZE : w.span;

    /* Each value and gate is read once, from the rows or the state, and what is kept is written. */
    const int64_t requests = rows / w.tokens, token_bytes = (ratio > 1 ? 8 : 4) * width;
    const int64_t saved = ratio == 1 ? 0 : w.tokens < w.kept ? w.tokens : w.kept;
    const int64_t made = is_prefill ? rows / ratio : rows;
    w.cache = describe_cache(format, HIPKV_FP8_E4M3, PAGE_SIZE, 0);
    const int64_t moved = requests * token_bytes * (w.first + groups * (w.tokens + saved)) +
                          made * (int64_t)(cache_row_bytes(&w.cache) + cache_bytes_apart(&w.cache));
    const int64_t calls = bench_choose_calls(bench, moved);

    w.cache.num_pages = calls * rows / PAGE_SIZE + 1;
    bench_fill_cache(bench, &w.cache);
    w.norm = HIPKV_MAKE(
        hipkv_norm, .kind = HIPKV_NORM_RMS, .epsilon = 1e-6,
        .weight = bench_download(generate_normal(BENCH_TENSOR(bench, HIPKV_BF16, width), 0, 1)));
    w.rotation = HIPKV_MAKE(hipkv_rotation, .pairing = HIPKV_PAIRING_ADJACENT, .turns_last = 1,
                            .cos_sin = bench_download(generate_normal(
                                BENCH_TENSOR(bench, HIPKV_FP32, length, ROPE_DIM), 0, 1)));
    w.all = HIPKV_MAKE(
        hipkv_compress_args, .ratio = ratio, .cache = &w.cache, .norm = &w.norm,
        .rotation = &w.rotation, .scaling.is_power_of_two = is_key,
        .flags = HIPKV_COMPRESS_ROUND_ROTATED | (groups > 1 ? HIPKV_COMPRESS_OVERLAP : 0) |
                 (is_prefill ? 0 : HIPKV_COMPRESS_DECODE),
        .values =
            generate_normal(BENCH_TENSOR(bench, HIPKV_FP32, calls * rows, groups * width), 0, 1));
    if (ratio > 1)
        make_state(bench, &w, calls * requests, is_paged);
    make_indices(bench, &w);

    hipkv_compress_args args;
    BENCH_TIME(bench,
               hipkv_compress(args_for_rows(&w, bench->call * rows, rows, &args), &bench->launch));
    BENCH_FOR_SAMPLES (bench, group, calls * made, SAMPLES)
        check_group(bench, &w,
                    is_prefill ? group / made * rows + (group % made + 1) * ratio - 1 : group);
    bench_copy_floor(bench, moved / 2);
}

static void run_decode(bench_case *bench) {
    time_compress(bench, false);
}

static void run_prefill(bench_case *bench) {
    time_compress(bench, true);
}

#define SHAPES "(d512|d128|dsv41-528|dsv41-288)/(r1|r2|r4|r128)/(pages|rings)"

const bench_family bench_compress_decode = {
    "compress/decode/" SHAPES "/b#", run_decode,
    BENCH_LISTED({"compress", "compress/decode/d512/r2/rings/b32"},
                 {"compress", "compress/decode/d512/r4/pages/b32"},
                 {"compress", "compress/decode/d128/r4/pages/b32"},
                 {"compress", "compress/decode/d512/r128/pages/b32"})};

const bench_family bench_compress_prefill = {
    "compress/prefill/" SHAPES "/t#", run_prefill,
    BENCH_LISTED({"compress", "compress/prefill/d512/r1/rings/t8192"},
                 {"compress", "compress/prefill/d512/r2/rings/t8192"},
                 {"compress", "compress/prefill/d512/r4/pages/t8192"},
                 {"compress", "compress/prefill/d128/r4/pages/t8192"},
                 {"compress", "compress/prefill/d512/r128/pages/t8192"},
                 {"compress", "compress/prefill/d512/r128/rings/t8192"})};
