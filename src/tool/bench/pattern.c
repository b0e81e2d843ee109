#include "tool/bench/pattern.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Returns the length of the number, or -1. */
static int read_count(const char *text, int64_t *value) {
    const size_t length = strspn(text, "0123456789");
    *value = strtoll(text, NULL, 10);
    return length > 0 && *value > 0 && *value <= INT32_MAX ? (int)length : -1;
}

/* Returns the length of the longest of "(a|b|c)" that starts the text, or -1. */
static int read_choice(const char *choices, const char *text, int64_t *index) {
    int longest = -1;
    for (int i = 0; *choices != ')'; i++) {
        const int length = (int)strcspn(++choices, "|)");
        if (length > longest && strncmp(choices, text, (size_t)length) == 0) {
            longest = length;
            *index = i;
        }
        choices += length;
    }
    return longest;
}

bool bench_parse_name(bench_case *bench, const char *pattern) {
    const char *text = bench->name;
    for (int count = 0; *pattern; pattern++) {
        if (*pattern != '#' && *pattern != '(') {
            if (*text++ != *pattern)
                return false;
            continue;
        }
        const int length = *pattern == '#' ? read_count(text, &bench->values[count])
                                           : read_choice(pattern, text, &bench->values[count]);
        if (length < 0)
            return false;
        snprintf(bench->words[count++], BENCH_MAX_WORD, "%.*s", length, text);
        text += length;
        if (*pattern == '(')
            pattern = strchr(pattern, ')');
    }
    return !*text;
}
