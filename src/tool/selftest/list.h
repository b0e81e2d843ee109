/* SELFTEST(name), in the order in which they run. */
SELFTEST(mla_set)
SELFTEST(mla_get)
