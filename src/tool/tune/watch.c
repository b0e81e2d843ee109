#include <errno.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "tool/tune/tune.h"

double tune_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static int fail(FILE *report, const char *what, const char *cause) {
    FILE *const files[] = {stderr, report};
    for (int i = 0; i < COUNT_OF(files); i++)
        fprintf(files[i], "\nhipkv tune: %s: %s\n", what, cause);
    return EXIT_FAILURE;
}

/* Until the input ends, or the deadline comes. */
static void relay(int input, FILE *report, double deadline) {
    while (tune_clock() < deadline) {
        const int milliseconds = (int)ceil(1e3 * fmax(deadline - tune_clock(), 0));
        if (poll(&(struct pollfd){.fd = input, .events = POLLIN}, 1, milliseconds) <= 0)
            continue;
        char text[4096];
        const ssize_t size = read(input, text, sizeof text);
        if (size <= 0)
            return;
        FILE *const files[] = {report, stdout};
        for (int i = 0; i < COUNT_OF(files); i++) {
            fwrite(text, 1, (size_t)size, files[i]);
            fflush(files[i]);
        }
    }
}

int tune_watch(int (*work)(const void *), const void *argument, FILE *report, double deadline) {
    int ends[2];
    const pid_t worker = pipe(ends) == 0 ? fork() : -1;
    if (worker < 0)
        return fail(report, "it cannot start its work", strerror(errno));
    if (worker == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(ends[1], STDOUT_FILENO);
        dup2(ends[1], STDERR_FILENO);
        exit(work(argument));
    }
    close(ends[1]);
    relay(ends[0], report, deadline);
    close(ends[0]);
    int status = 0;
    pid_t ended = 0;
    while ((ended = waitpid(worker, &status, WNOHANG)) == 0 && tune_clock() < deadline)
        poll(NULL, 0, 10);
    /* A process that hangs in the driver may not die, so nothing waits for it. */
    if (ended == 0) {
        kill(worker, SIGKILL);
        return fail(report, "the work was stopped", "its time ran out");
    }
    if (ended < 0)
        return fail(report, "the work was lost", strerror(errno));
    return WIFEXITED(status) ? WEXITSTATUS(status)
                             : fail(report, "the work crashed", strsignal(WTERMSIG(status)));
}
