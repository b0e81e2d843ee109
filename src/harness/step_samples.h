/* Seeded calls of the operations on steps, tables and indices, for the selftest and the tests.
 *
 * Each draws shapes, layouts, index types, options and ranks, puts garbage among its indices,
 * lengths and pages, and runs the operation beside its reference. It returns null, or what went
 * wrong. The caller frees the mirrors. */
#ifndef HK_HARNESS_STEP_SAMPLES_H
#define HK_HARNESS_STEP_SAMPLES_H

const char *sample_advance_step(void);
const char *sample_slot_mapping(void);
const char *sample_slice_table(void);
const char *sample_index_to_slot(void);
const char *sample_window_slots(void);
const char *sample_pack_indices(void);
const char *sample_kpool_fit(void);
const char *sample_row_offsets(void);
const char *sample_list_pages(void);
const char *sample_split_pages(void);
const char *sample_block_table_transform(void);

#endif
