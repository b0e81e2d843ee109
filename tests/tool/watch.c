/* `hipkv tune` keeps its deadline and its report, whatever becomes of its work. */
#include <signal.h>
#include <unistd.h>

#include "temporary_file.h"
#include "tool/tune/tune.h"

/* SIGSTOP stands for a GPU that hangs. */
static int print_and_raise(const void *signal_number) {
    fputs("so far\n", stderr);
    return raise(*(const int *)signal_number);
}

Test(watch, a_hang_or_a_crash_ends_in_time_and_is_reported) {
    cr_assert(freopen("/dev/null", "w", stdout) && freopen("/dev/null", "w", stderr));
    setvbuf(stderr, NULL, _IONBF, 0);
    FOR_EACH (int, signal_number, SIGSTOP, SIGKILL) {
        const bool hangs = signal_number == SIGSTOP;
        const char *path = temporary_file();
        FILE *report = fopen(path, "w");
        const double start = tune_clock();
        cr_assert_eq(tune_watch(print_and_raise, &signal_number, report, start + (hangs ? 1 : 60)),
                     1);
        cr_assert_lt(tune_clock() - start, 30);
        fclose(report);
        char text[256];
        read_text(path, text, sizeof text);
        cr_assert(strstr(text, "so far") && strstr(text, hangs ? "time ran out" : "crashed"), "%s",
                  text);
    }
}
