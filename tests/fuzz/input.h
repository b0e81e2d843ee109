// What the fuzzer's targets share: their input, and how they judge a result.
#ifndef HK_TESTS_FUZZ_INPUT_H
#define HK_TESTS_FUZZ_INPUT_H

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <hipkv/hipkv.h>

inline void require(bool condition, const char *what) {
    if (condition)
        return;
    std::fprintf(stderr, "%s; the last error is: %s\n", what, hipkv_last_error());
    std::abort();
}

inline bool error_names(const char *function) {
    return std::strncmp(hipkv_last_error(), function, std::strlen(function)) == 0;
}

template <typename Value>
Value get(const void *at) {
    Value value;
    std::memcpy((void *)&value, at, sizeof(Value));
    return value;
}

template <typename Value>
void put(void *at, Value value) {
    std::memcpy(at, (const void *)&value, sizeof(Value));
}

struct input {
    const uint8_t *at, *end;

    uint64_t take(int bytes) {
        uint64_t value = 0;
        for (int i = 0; i < bytes && at < end; i++)
            value |= uint64_t{*at++} << 8 * i;
        return value;
    }

    // Small, next to a power of two of either sign, or anything.
    int64_t integer() {
        const uint64_t form = take(1), detail = take(1);
        const uint64_t edge = (uint64_t{1} << detail % 64) + detail / 64 - 1;
        return (int64_t)(form < 64    ? detail % 16
                         : form < 208 ? edge
                         : form < 240 ? -edge
                                      : take(8));
    }
};

#endif
