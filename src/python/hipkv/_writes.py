"""The arrays that each operation changes, which C's types do not tell."""

WRITES = {
    "advance_step": "seq_lens tokens positions slots",
    "block_table_transform": "out",
    "copy_pages": "destination.data destination.layers",
    "copy_rows": "destination.data destination.layers",
    "index_to_slot": "slots counts",
    "indexer_get": "keys scales",
    "indexer_quantize": "out out_weights",
    "indexer_scores": "scores",
    "indexer_set": "cache.data",
    "kpool_expand": "tokens lengths",
    "kpool_fit": "out",
    "kpool_set": "cache.data key_rings gate_rings",
    "kv_get": "keys values",
    "kv_set": "cache.keys cache.values cache.key_scales cache.value_scales",
    "list_pages": "pages indptr last_page_lens",
    "merge_attention": "out lse",
    "mla_convert": "destination.data",
    "mla_get": "nope rope",
    "mla_set": "cache.data rope_out query_out",
    "pack_indices": "packed indptr",
    "pad_heads": "out",
    "row_offsets": "offsets",
    "select": "slots tokens lengths top_keys top_scores",
    "slice_table": "slices count",
    "slice_update": "cache.data",
    "slot_mapping": "slots positions requests",
    "sparse_mla": "out lse max_logit",
    "split_pages": "out",
    "topk": "indices top_scores",
    "unpad_heads": "out",
    "window_slots": "slots counts",
    "zero_pages": "pool.data pool.layers",
}
WRITTEN_PATHS = {
    operation: [*paths.split(), "launch.fault", "launch.workspace"]
    for operation, paths in WRITES.items()
}


def is_written(operation: str, path: str) -> bool:
    return path in WRITTEN_PATHS[operation]
