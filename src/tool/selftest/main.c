#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tool/selftest/selftest.h"
#include "tool/tool.h"

static const struct {
    const char *name;
    const char *(*run)(void);
} checks[] = {
#define SELFTEST(name) {#name, selftest_##name},
#include "tool/selftest/list.h"
};

static bool run_check(int index) {
    printf("%-28s", checks[index].name);
    fflush(stdout);
    random_seed(0);
    const char *problem = checks[index].run();
    printf("%s%s\n", problem ? "FAILED: " : "ok", problem ? problem : "");
    mirror_free_all();
    return !problem;
}

int selftest_main(int argc, char **argv) {
    bool only_list = false;
    const int filters = read_options(
        argc, argv, "[FILTER...]",
        "Checks the hardware primitives, then each operation against its reference, on the\n"
        "current device. Paste the whole report into a bug. A filter is part of a check's name.",
        (command_option[]){{"--list", .help = "print the checks' names", .flag = &only_list}, {0}});
    bool is_chosen[COUNT_OF(checks)] = {false};
    for (int filter = 1; filter <= filters; filter++) {
        bool matches = false;
        for (int i = 0; i < COUNT_OF(checks); i++)
            if (strstr(checks[i].name, argv[filter]))
                matches = is_chosen[i] = true;
        if (!matches)
            usage_error("selftest", "no check has '%s' in its name", argv[filter]);
    }
    if (!only_list && !print_machine())
        return EXIT_FAILURE;

    int passed = 0, count = 0;
    for (int i = 0; i < COUNT_OF(checks); i++) {
        if (filters && !is_chosen[i])
            continue;
        if (only_list) {
            puts(checks[i].name);
            continue;
        }
        if (count++ == 0)
            puts("");
        passed += run_check(i);
    }
    if (!only_list)
        printf("\n%d of %d checks passed\n", passed, count);
    return passed == count ? EXIT_SUCCESS : EXIT_FAILURE;
}
