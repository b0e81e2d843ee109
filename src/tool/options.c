#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tool/tool.h"

void usage_error(const char *command, const char *format, ...) {
    const char *space = *command ? " " : "";
    fprintf(stderr, "hipkv%s%s: ", space, command);
    va_list values;
    va_start(values, format);
    vfprintf(stderr, format, values);
    va_end(values);
    fprintf(stderr, "\nSee 'hipkv%s%s --help'.\n", space, command);
    exit(EXIT_USAGE);
}

static _Noreturn void print_help(const char *command, const char *operands, const char *description,
                                 const command_option *options) {
    printf("usage: hipkv %s [OPTION...]%s%s\n\n%s\n\n", command, operands ? " " : "",
           operands ? operands : "", description);
    for (const command_option *option = options; option->name; option++)
        printf("  %s %-*s %s\n", option->name, 19 - (int)strlen(option->name),
               option->value_name ? option->value_name : "", option->help);
    printf("  %-20s print this text\n", "--help");
    exit(EXIT_SUCCESS);
}

static void set_option(const char *command, const command_option *option, const char *value) {
    if (option->flag && value)
        usage_error(command, "%s takes no value", option->name);
    if (option->flag) {
        *option->flag = true;
        return;
    }
    if (!value)
        usage_error(command, "%s needs a value", option->name);
    if (option->text) {
        *option->text = value;
        return;
    }
    char *end = NULL;
    const long number = strtol(value, &end, 10);
    if (end == value || *end || number < option->least || number > option->most)
        usage_error(command, "%s is '%s'; expected %d to %d", option->name, value, option->least,
                    option->most);
    *option->number = (int)number;
}

int read_options(int argc, char **argv, const char *operands, const char *description,
                 const command_option *options) {
    const char *command = argv[0];
    int count = 0;
    for (int i = 1; i < argc; i++) {
        char *word = argv[i];
        if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0)
            print_help(command, operands, description, options);
        if (*word != '-') {
            if (!operands)
                usage_error(command, "unexpected argument '%s'", word);
            argv[++count] = word;
            continue;
        }
        const size_t length = strcspn(word, "=");
        const command_option *option = options;
        while (option->name && (strncmp(option->name, word, length) != 0 || option->name[length]))
            option++;
        if (!option->name)
            usage_error(command, "unknown option '%s'", word);
        const char *value = word[length] ? word + length + 1 : NULL;
        set_option(command, option, value || option->flag ? value : argv[++i]);
    }
    return count;
}
