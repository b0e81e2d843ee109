/* BENCH_FAMILY(name), in the order in which they run. */
BENCH_FAMILY(mla_set)
BENCH_FAMILY(mla_get)
BENCH_FAMILY(prefill)
BENCH_FAMILY(decode)
BENCH_FAMILY(decode_lengths)
BENCH_FAMILY(topk)
BENCH_FAMILY(topk_special)
