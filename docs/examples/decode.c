/* A decode loop over a paged cache: write, map, attend, advance.
 *
 * Queries are zero and a token's row holds a multiple of its position, so each output follows from
 * the mean position so far. An engine would capture the four calls in a graph. */
#include <hipkv/hipkv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { REQUESTS = 2, HEADS = 16, WIDTH = 512, PAGE_SIZE = 4, TABLE_WIDTH = 3 };
enum { STEPS = TABLE_WIDTH * PAGE_SIZE };

static void check(hipkv_status status) {
    if (status == HIPKV_SUCCESS)
        return;
    fprintf(stderr, "%s: %s\n", hipkv_status_name(status), hipkv_last_error());
    exit(EXIT_FAILURE);
}

/* Device memory from any allocator would do. It lasts until the program ends. */
static void *on_device(const void *host, size_t bytes) {
    void *device = NULL;
    check(hipkv_malloc(&device, bytes));
    if (host)
        check(hipkv_memcpy(device, host, bytes));
    return device;
}

static hipkv_tensor for_each_request(int32_t first, int32_t second) {
    const int32_t values[REQUESTS] = {first, second};
    return hipkv_tensor_1d(on_device(values, sizeof values), HIPKV_INT32, REQUESTS);
}

static float from_bf16(uint16_t bits) {
    const uint32_t word = (uint32_t)bits << 16;
    float value = 0;
    memcpy(&value, &word, sizeof value);
    return value;
}

int main(void) {
    static float rows[REQUESTS][WIDTH];
    static uint16_t heads[REQUESTS][HEADS][WIDTH];
    const int32_t pages[REQUESTS][TABLE_WIDTH] = {{4, 0, 3}, {1, 5, 2}};
    int32_t selected[REQUESTS][STEPS];
    memset(selected, 0xFF, sizeof selected); /* -1 is padding */

    const hipkv_cache cache =
        HIPKV_MAKE(hipkv_cache, .dtype = HIPKV_BF16, .nope_dim = WIDTH, .page_size = PAGE_SIZE,
                   .num_pages = REQUESTS * TABLE_WIDTH,
                   .data = on_device(NULL, sizeof(uint16_t) * REQUESTS * STEPS * WIDTH));
    const hipkv_block_table table =
        HIPKV_MAKE(hipkv_block_table, .page_size = PAGE_SIZE,
                   .pages = hipkv_tensor_2d(on_device(pages, sizeof pages), HIPKV_INT32, REQUESTS,
                                            TABLE_WIDTH));

    const hipkv_mla_set_args write = HIPKV_MAKE(
        hipkv_mla_set_args, .cache = &cache,
        .slots = for_each_request(pages[0][0] * PAGE_SIZE, pages[1][0] * PAGE_SIZE),
        .nope = hipkv_tensor_2d(on_device(NULL, sizeof rows), HIPKV_FP32, REQUESTS, WIDTH));
    const hipkv_tensor indices =
        hipkv_tensor_2d(on_device(NULL, sizeof selected), HIPKV_INT32, REQUESTS, STEPS);
    const hipkv_index_to_slot_args map =
        HIPKV_MAKE(hipkv_index_to_slot_args, .table = &table, .indices = indices, .slots = indices);
    const hipkv_keys keys = HIPKV_MAKE(hipkv_keys, .cache = &cache, .slots = map.slots);
    const hipkv_sparse_mla_args attend = HIPKV_MAKE(
        hipkv_sparse_mla_args, .keys = &keys, .softmax_scale = 0.0625F,
        .q = hipkv_tensor_3d(on_device(heads, sizeof heads), HIPKV_BF16, REQUESTS, HEADS, WIDTH),
        .out = hipkv_tensor_3d(on_device(NULL, sizeof heads), HIPKV_BF16, REQUESTS, HEADS, WIDTH));
    const hipkv_advance_step_args advance =
        HIPKV_MAKE(hipkv_advance_step_args, .table = &table, .sampled = for_each_request(11, 22),
                   .seq_lens = for_each_request(1, 1), .tokens = for_each_request(0, 0),
                   .positions = for_each_request(0, 0), .slots = write.slots);

    hipkv_plan plan = HIPKV_INIT(hipkv_plan);
    check(hipkv_sparse_mla(&attend, &HIPKV_MAKE(hipkv_launch, .plan = &plan)));
    const hipkv_launch launch = HIPKV_MAKE(hipkv_launch, .workspace_bytes = plan.workspace_bytes,
                                           .workspace = on_device(NULL, plan.workspace_bytes));

    for (int position = 0; position < STEPS; position++) {
        /* A model makes the rows, and an indexer the selection. */
        for (int request = 0; request < REQUESTS; request++) {
            rows[request][0] = (float)(position * (request + 1));
            selected[request][position] = position;
        }
        check(hipkv_memcpy(write.nope.data, rows, sizeof rows));
        check(hipkv_memcpy(indices.data, selected, sizeof selected));

        check(hipkv_mla_set(&write, &launch));
        check(hipkv_index_to_slot(&map, &launch));
        check(hipkv_sparse_mla(&attend, &launch));
        check(hipkv_advance_step(&advance, &launch));

        check(hipkv_memcpy(heads, attend.out.data, sizeof heads));
        const float first = from_bf16(heads[0][0][0]), second = from_bf16(heads[1][HEADS - 1][0]);
        if (2 * first != (float)position || second != (float)position) {
            fprintf(stderr, "position %d gave %g and %g\n", position, first, second);
            return EXIT_FAILURE;
        }
    }
    printf("%d steps are right on %s, with %s\n", STEPS, hipkv_platform(), plan.kernel);
    return EXIT_SUCCESS;
}
