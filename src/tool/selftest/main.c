#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tool/selftest/selftest.h"
#include "tool/tool.h"

static bool matches_any(const selftest *check, char *const *filters, int count) {
    for (int i = 0; i < count; i++)
        if (strstr(check->name, filters[i]))
            return true;
    return false;
}

static bool run_check(const selftest *check) {
    printf("%-28s", check->name);
    fflush(stdout);
    random_seed(0);
    const char *problem = check->run();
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
    for (int filter = 1; filter <= filters; filter++) {
        bool matches = false;
        for (int i = 0; selftest_at(i); i++)
            matches |= matches_any(selftest_at(i), &argv[filter], 1);
        if (!matches)
            usage_error("selftest", "no check has '%s' in its name", argv[filter]);
    }
    if (!only_list && !print_machine())
        return EXIT_FAILURE;

    int passed = 0, count = 0;
    for (int i = 0; selftest_at(i); i++) {
        const selftest *check = selftest_at(i);
        if (filters && !matches_any(check, &argv[1], filters))
            continue;
        if (only_list) {
            puts(check->name);
            continue;
        }
        if (count++ == 0)
            puts("");
        passed += run_check(check);
    }
    if (!only_list)
        printf("\n%d of %d checks passed\n", passed, count);
    return passed == count ? EXIT_SUCCESS : EXIT_FAILURE;
}
