#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "harness/samples.h"
#include "tool/tool.h"

static const struct {
    const char *name;
    int (*run)(int argc, char **argv);
    const char *summary;
} commands[] = {
    {"info", info_main, "describe the build and the device"},
    {"demo", demo_main, "prefill and decode a batch in one layer of a model, and check it"},
    {"selftest", selftest_main, "check every hardware primitive and operation on the device"},
    {"bench", bench_main, "time operations beside the memory floors"},
    {"tune", tune_main, "check the device, fit the planner's costs to it, and write a report"},
};

static int print_usage(FILE *file, int status) {
    fprintf(file, "usage: hipkv COMMAND [OPTION...]\n\n");
    for (int i = 0; i < COUNT_OF(commands); i++)
        fprintf(file, "  %-10s %s\n", commands[i].name, commands[i].summary);
    fprintf(file, "\nEach command has --help. 'hipkv --version' prints the version.\n");
    return status;
}

/* Runs at every exit, since --help leaves from deep inside a command. */
static void fail_if_output_was_lost(void) {
    if (fflush(stdout) == 0 && !ferror(stdout))
        return;
    fputs("hipkv: the output could not be written\n", stderr);
    _Exit(EXIT_FAILURE);
}

int main(int argc, char **argv) {
    /* A crash in a kernel must not take the lines before it along. */
    setvbuf(stdout, NULL, _IOLBF, BUFSIZ);
    atexit(fail_if_output_was_lost);
    if (argc < 2)
        return print_usage(stderr, EXIT_USAGE);
    if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0)
        return print_usage(stdout, EXIT_SUCCESS);
    if (strcmp(argv[1], "--version") == 0) {
        printf("hipkv %s\n", hipkv_version());
        return EXIT_SUCCESS;
    }
    for (int i = 0; i < COUNT_OF(commands); i++)
        if (strcmp(argv[1], commands[i].name) == 0)
            return commands[i].run(argc - 1, argv + 1);
    usage_error("", "unknown command '%s'", argv[1]);
}
