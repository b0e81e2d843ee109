/* What the commands share. */
#ifndef HK_TOOL_TOOL_H
#define HK_TOOL_TOOL_H

#include "harness/probe.h"

enum { EXIT_USAGE = 2 };

/* argv[0] is the command's name. Each returns the exit status. */
int bench_main(int argc, char **argv);
int demo_main(int argc, char **argv);
int info_main(int argc, char **argv);
int selftest_main(int argc, char **argv);
int tune_main(int argc, char **argv);

/* Exactly one of flag, text and number is set. A number lies in [least, most]. */
typedef struct command_option {
    const char *name; /* with its dashes */
    const char *value_name;
    const char *help;
    bool *flag;
    const char **text;
    int *number;
    int least, most;
} command_option;

/* Reads options, which end with an empty one, and answers --help. Moves the other arguments to
 * argv[1] onward, and returns their count. They are refused if `operands` is null. */
int read_options(int argc, char **argv, const char *operands, const char *description,
                 const command_option *options);

/* Prints the mistake, and exits with EXIT_USAGE. */
__attribute__((format(printf, 2, 3))) _Noreturn void usage_error(const char *command,
                                                                 const char *format, ...);

/* Prints the build and the current device. False, with the reason printed, if there is none or its
 * cost table is refused. */
bool print_machine(void);

#endif
