/* Every operation on steps, tables and indices agrees with its reference on drawn calls, in every
 * byte of every buffer and in the fault record. */
#include "check.h"
#include "harness/step_samples.h"

enum { SEEDS = 400 };

static void check_seeds(const char *(*sample)(void)) {
    for (int seed = 1; seed <= SEEDS; seed++) {
        random_seed((uint64_t)seed);
        const char *problem = sample();
        cr_assert_null(problem, "seed %d: %s", seed, problem);
        mirror_free_all();
    }
}

#define PROPERTY(operation)                                                                        \
    Test(step_properties, operation) {                                                             \
        check_seeds(sample_##operation);                                                           \
    }

PROPERTY(advance_step)
PROPERTY(slot_mapping)
PROPERTY(slice_table)
PROPERTY(index_to_slot)
PROPERTY(window_slots)
PROPERTY(pack_indices)
PROPERTY(kpool_fit)
PROPERTY(row_offsets)
PROPERTY(list_pages)
PROPERTY(split_pages)
PROPERTY(block_table_transform)
