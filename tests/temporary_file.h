/* Files that vanish with the test's process. */
#ifndef HK_TESTS_TEMPORARY_FILE_H
#define HK_TESTS_TEMPORARY_FILE_H

#include <stdio.h>

#include "check.h"

/* The path of a new, empty file. Child processes can open it too. */
static inline const char *temporary_file(void) {
    static struct {
        FILE *file;
        char path[32];
    } files[16];
    static int count;
    cr_assert_lt(count, COUNT_OF(files));
    files[count].file = tmpfile();
    snprintf(files[count].path, sizeof files[count].path, "/proc/self/fd/%d",
             fileno(files[count].file));
    return files[count++].path;
}

static inline void read_text(const char *path, char *text, size_t capacity) {
    FILE *file = fopen(path, "r");
    text[fread(text, 1, capacity - 1, file)] = '\0';
    fclose(file);
}

#endif
