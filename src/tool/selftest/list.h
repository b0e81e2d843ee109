/* SELFTEST(name), in the order in which they run. */
SELFTEST(mla_set)
SELFTEST(mla_get)
SELFTEST(sparse_mla_16_bit)
SELFTEST(sparse_mla_fp8)
SELFTEST(sparse_mla_many_heads)
SELFTEST(sparse_mla_splits)
SELFTEST(sparse_mla_uneven)
SELFTEST(sparse_mla_two_caches)
