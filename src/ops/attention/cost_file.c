/* The device and its kernels decide which lines a table has. A file must have each of them once, in
 * any order, and no other. So it can only ever change numbers. */
#include "ops/attention/cost_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <string.h>
#include <unistd.h>

#include "ops/attention/tuning.h"

enum {
    IDENTITY_ENTRIES = 5,
    TARGET_ENTRIES = 4,
    MAX_ENTRIES = IDENTITY_ENTRIES + TARGET_ENTRIES + HK_CALL_CLASSES + 2 * HK_MAX_COSTED_KERNELS,
    MAX_FILE_BYTES = 128 << 10
};

/* A line. It sets a number or a flag, or else must have this very text. */
typedef struct entry {
    char label[160];
    char text[sizeof((hk_device *)0)->name];
    float *number;
    hk_cost_range range;
    bool *flag;
} entry;

const char *hipkv_private_class_name(int call_class) {
#define BY_HEADS(keys) keys ", 1 to 16 heads", keys ", 17 to 64 heads", keys ", over 64 heads"
    static const char *const names[] = {BY_HEADS("16-bit keys"), BY_HEADS("plain fp8 keys"),
                                        BY_HEADS("fp8 keys with fp32 scales"),
                                        BY_HEADS("fp8 keys with e8m0 scales")};
    _Static_assert(sizeof names / sizeof *names == HK_CALL_CLASSES, "each class needs a name");
    return names[call_class];
}

/* Editors and mail add blanks to the ends of lines, and remove them. */
static char *trim(char *text) {
    static const char blanks[] = " \t\r";
    text += strspn(text, blanks);
    for (size_t end = strlen(text); end > 0 && strchr(blanks, text[end - 1]); end--)
        text[end - 1] = '\0';
    return text;
}

static entry identity_entry(const hk_device *device, int index) {
#define TARGET_NAME(unused, name, ...) #name,
    static const char *const targets[] = {HK_TARGETS(TARGET_NAME, )};
    char units[16];
    snprintf(units, sizeof units, "%d", device->compute_units);
    const char *const lines[IDENTITY_ENTRIES][2] = {
        {"hipkv cost table", "1"},
        {"device", device->name},
        {"architecture", device->architecture},
        {"target", targets[__builtin_ctz(device->target)]},
        {"compute units", units}};
    entry e = {0};
    snprintf(e.label, sizeof e.label, "%s", lines[index][0]);
    snprintf(e.text, sizeof e.text, "%s", lines[index][1]);
    return e;
}

static entry target_entry(hk_costs *costs, int index) {
    const entry entries[TARGET_ENTRIES] = {
        {"block_ns", .number = &costs->block_ns, HK_OVERHEAD_NS_RANGE},
        {"block_head_ns", .number = &costs->block_head_ns, HK_OVERHEAD_NS_RANGE},
        {"combine_ns", .number = &costs->combine_ns, HK_OVERHEAD_NS_RANGE},
        {"unit_bytes_per_ns", .number = &costs->unit_bytes_per_ns, HK_BYTES_PER_NS_RANGE}};
    return entries[index];
}

static entry class_entry(hk_costs *costs, int index) {
    entry e = {.flag = &costs->is_used_for[index]};
    snprintf(e.label, sizeof e.label, "use for %s", hipkv_private_class_name(index));
    return e;
}

static entry kernel_entry(hk_costs *costs, int index) {
    hk_kernel_costs *row = &costs->kernels[index / 2];
    const hk_attention_features *has = &row->kernel->supports;
    const bool is_start = index % 2;
    entry e = {.number = is_start ? &row->start_ns : &row->key_ns,
               .range = is_start ? HK_OVERHEAD_NS_RANGE : HK_KEY_NS_RANGE};
    snprintf(e.label, sizeof e.label, "%s storages=%u conditions=%u out=%s width=%d tile=%dx%d %s",
             row->kernel->kernel.name, has->storages, has->conditions,
             has->out_dtype ? hipkv_dtype_name(has->out_dtype) : "any", has->key_width,
             row->kernel->cost.tile_rows, row->kernel->cost.tile_keys,
             is_start ? "start_ns" : "key_ns");
    return e;
}

static int count_entries(const hk_costs *costs) {
    return IDENTITY_ENTRIES + TARGET_ENTRIES + HK_CALL_CLASSES + 2 * costs->num_kernels;
}

static entry entry_at(hk_costs *costs, int index) {
    if (index < IDENTITY_ENTRIES)
        return identity_entry(costs->device, index);
    index -= IDENTITY_ENTRIES;
    if (index < TARGET_ENTRIES)
        return target_entry(costs, index);
    index -= TARGET_ENTRIES;
    return index < HK_CALL_CLASSES ? class_entry(costs, index)
                                   : kernel_entry(costs, index - HK_CALL_CLASSES);
}

void hipkv_private_write_costs(FILE *file, const hk_costs *costs) {
    hk_costs copy = *costs;
    for (int i = 0; i < count_entries(costs); i++) {
        const entry e = entry_at(&copy, i);
        if (e.number)
            fprintf(file, "%s: %.3f\n", e.label, *e.number);
        else
            fprintf(file, "%s: %s\n", e.label, !e.flag ? e.text : *e.flag ? "yes" : "no");
    }
}

typedef struct reader {
    const char *path;
    hk_costs *costs;
    int line; /* 0 where the whole file is meant */
    bool is_seen[MAX_ENTRIES];
    char *problem;
} reader;

/* Returns false. */
__attribute__((format(printf, 2, 3))) static bool refuse(const reader *r, const char *format, ...) {
    const int prefix = snprintf(r->problem, HK_COST_PROBLEM_BYTES,
                                r->line ? "%.256s:%d: " : "%.256s: ", r->path, r->line);
    va_list values;
    va_start(values, format);
    vsnprintf(r->problem + prefix, HK_COST_PROBLEM_BYTES - (size_t)prefix, format, values);
    va_end(values);
    return false;
}

/* Digits, with at most one point. strtod would follow the program's locale. */
static bool read_decimal(const char *text, double *value) {
    const char *point = strchr(text, '.');
    double digits = 0, scale = 1;
    for (const char *at = text; *at; at++) {
        if (at == point && at > text)
            continue;
        if (*at < '0' || *at > '9')
            return false;
        digits = 10 * digits + (*at - '0');
        scale *= point && at > point ? 10 : 1;
    }
    *value = digits / scale;
    return *text;
}

static bool read_value(const reader *r, entry *e, const char *value) {
    if (e->flag) {
        *e->flag = strcmp(value, "yes") == 0;
        return *e->flag || strcmp(value, "no") == 0 ||
               refuse(r, "%s is \"%.64s\"; expected yes or no", e->label, value);
    }
    if (!e->number)
        return strcmp(value, trim(e->text)) == 0 ||
               refuse(r, "%s is \"%.128s\"; expected \"%.128s\". Run hipkv tune on this device",
                      e->label, value, e->text);
    double number = 0;
    if (!(read_decimal(value, &number) && number >= e->range.least && number <= e->range.most))
        return refuse(r, "%s is \"%.64s\"; expected a decimal number from %d.%03d to %d", e->label,
                      value, (int)e->range.least, (int)(1000 * e->range.least) % 1000,
                      (int)e->range.most);
    *e->number = (float)number;
    return true;
}

static bool read_line(reader *r, char *line) {
    if (!*line || *line == '#')
        return true;
    char *colon = strchr(line, ':');
    if (!colon)
        return refuse(r, "the line is \"%.64s\"; expected a label, a colon and a value", line);
    *colon = '\0';
    for (int i = 0; i < count_entries(r->costs); i++) {
        if (r->is_seen[i])
            continue;
        entry e = entry_at(r->costs, i);
        if (strcmp(line, e.label) == 0) {
            r->is_seen[i] = true;
            return read_value(r, &e, trim(colon + 1));
        }
    }
    return refuse(r, "\"%.160s\" is repeated, or is no cost or kernel of this build", line);
}

/* `text` has room for MAX_FILE_BYTES and a null. A pipe without a writer must not block a call. */
static bool read_text(const reader *r, char *text) {
    const int file = open(r->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    size_t size = 0;
    ssize_t got = file < 0 ? -1 : 1;
    while (got > 0 && (got = read(file, text + size, MAX_FILE_BYTES - size)) > 0)
        size += (size_t)got;
    const int error = errno;
    if (file >= 0)
        close(file);
    char reason[128];
    if (got < 0)
        return refuse(r, "it cannot be read: %s", strerror_r(error, reason, sizeof reason));
    text[size] = '\0';
    return (size < MAX_FILE_BYTES && strlen(text) == size) ||
           refuse(r, "expected a text of less than %d bytes", MAX_FILE_BYTES);
}

bool hk_read_cost_file(const char *path, hk_costs *costs, char problem[HK_COST_PROBLEM_BYTES]) {
    static char text[MAX_FILE_BYTES + 1];
    reader r = {path, costs, .problem = problem};
    if (!read_text(&r, text))
        return false;
    for (char *rest = text; *rest;) {
        char *line = strsep(&rest, "\n");
        r.line++;
        if (!rest)
            return refuse(&r, "the line has no end; the file may be cut short");
        if (!read_line(&r, trim(line)))
            return false;
    }
    r.line = 0;
    for (int i = 0; i < count_entries(costs); i++)
        if (!r.is_seen[i])
            return refuse(&r, "it lacks \"%s\"; it is cut short, or is for another build",
                          entry_at(costs, i).label);
    snprintf(costs->path, sizeof costs->path, "%s", path);
    return true;
}
