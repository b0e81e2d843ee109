/* LLVM turns machine code into text, and this reads the text. Whatever it does not understand, be
 * it a mnemonic, an operand or a modifier, makes the instruction unknown. */
#include <ctype.h>
#include <llvm-c/Disassembler.h>
#include <llvm-c/Target.h>
#include <search.h>
#include <stdlib.h>

#include "kernels.h"
#include "numbers.h"

enum { TEXT_BYTES = 256, MAX_WORDS = 16 };

static LLVMDisasmContextRef disassembler;
static struct hsearch_data operations;

static void prepare(void) {
    LLVMInitializeAMDGPUTargetInfo();
    LLVMInitializeAMDGPUTargetMC();
    LLVMInitializeAMDGPUDisassembler();
    disassembler =
        LLVMCreateDisasmCPU("amdgcn-amd-amdhsa", simulated_chip()->name, NULL, 0, NULL, NULL);
    if (!disassembler || !hcreate_r(2048, &operations))
        stop(EXIT_CANNOT_JUDGE, NULL, "LLVM has no disassembler for %s", simulated_chip()->name);
    const operation *const tables[] = {scalar_operations, vector_operations, lane_operations,
                                       matrix_operations, memory_operations, NULL};
    ENTRY *entered = NULL;
    for (const operation *const *table = tables; *table; table++)
        for (const operation *row = *table; row->name; row++)
            hsearch_r((ENTRY){(char *)row->name, (void *)row}, ENTER, &entered, &operations);
}

/* Removes them from the word, if it has both. */
static bool strip(char **word, const char *prefix, const char *suffix) {
    const size_t length = strlen(*word), before = strlen(prefix), after = strlen(suffix);
    if (length < before + after || strncmp(*word, prefix, before) != 0 ||
        strcmp(*word + length - after, suffix) != 0)
        return false;
    (*word)[length - after] = '\0';
    *word += before;
    return true;
}

static bool is_among(const char *word, const char *const *words) {
    while (*words && strcmp(word, *words) != 0)
        words++;
    return *words;
}
#define IS_AMONG(word, ...) is_among(word, (const char *const[]){__VA_ARGS__, NULL})

/* The encoding does not change the meaning, but two modifiers do. */
static const operation *find_operation(char **words, int count) {
    (void)(strip(words, "", "_e32") || strip(words, "", "_e64") || strip(words, "", "_sdwa") ||
           strip(words, "", "_dpp"));
    const char *variant = "";
    for (int i = 1; i < count; i++) {
        variant = IS_AMONG(words[i], "clamp", "lds") ? words[i] : variant;
        /* With these, an atomic returns the old value, and so has one more operand. */
        if (strstr(words[0], "_atomic_") && IS_AMONG(words[i], "glc", "sc0"))
            variant = "rtn";
    }
    char name[2 * TEXT_BYTES];
    snprintf(name, sizeof name, "%s%s%s", words[0], *variant ? "_" : "", variant);
    ENTRY *found = NULL;
    return hsearch_r((ENTRY){.key = name}, FIND, &found, &operations) ? found->data : NULL;
}

static bool read_register(const kernel *k, char *word, operand *to) {
    static const struct {
        const char *name;
        int first;
    } named[] = {{"vcc", VCC}, {"exec", EXEC}, {"flat_scratch", FLAT_SCRATCH}, {"m0", M0}};
    for (size_t i = 0; i < sizeof named / sizeof *named; i++)
        if (strip(&word, named[i].name, "")) {
            to->first = named[i].first + IS_AMONG(word, "_hi");
            to->count = *word || to->first == M0 ? 1 : 2;
            return IS_AMONG(word, "", "_lo", "_hi");
        }
    const char file = *word++;
    const bool is_range = strip(&word, "[", "]");
    if (!strchr("sva", file) || !isdigit(*word))
        return false;
    const int first = (int)strtol(word, &word, 10);
    to->count = is_range ? (int)strtol(word + 1, &word, 10) - first + 1 : 1;
    to->first =
        first + (file == 's' ? 0 : FIRST_VECTOR) + (file == 'a' ? k->accumulator_offset : 0);
    return !*word;
}

/* A literal has 32 bits, which only a signed operand extends with its sign. */
static bool read_constant(const char *word, type t, operand *to) {
    uint64_t *bits = &to->constant;
    char *end = NULL;
    to->is_float = strchr(word, '.');
    if (to->is_float) {
        const double value = strtod(word, &end);
        *bits = t >= T_u64   ? AS(uint64_t, double, value)
                : t == T_f16 ? f16_bits((float)value)
                             : f32_bits((float)value);
    } else {
        *bits = strtoull(word, &end, 0);
        if (strncmp(word, "0x", 2) == 0)
            *bits = t == T_i64 ? (uint64_t)sign_extended(*bits, 32) : (uint32_t)*bits;
    }
    return end != word && !*end;
}

static bool read_operand(const kernel *k, char *word, type t, operand *to) {
    to->neg = strip(&word, "neg(", ")") || (!isdigit(word[1]) && strip(&word, "-", ""));
    to->abs = strip(&word, "|", "|");
    to->sext = strip(&word, "sext(", ")");
    strip(&word, "lit(", ")");
    return IS_AMONG(word, "off") || read_constant(word, t, to) || read_register(k, word, to);
}

static bool read_selection(char *word, operand *to) {
    to->select_bits = strip(&word, "BYTE_", "") ? 8 : strip(&word, "WORD_", "") ? 16 : 32;
    to->select_shift = to->select_bits == 32 ? 0 : (*word - '0') * to->select_bits;
    return true;
}

/* Such as "0,1": a flag for each source, and perhaps a last one for the result. */
static bool read_flags(const char *list, instruction *in, size_t flag_offset) {
    for (int i = 0; i < (int)(strlen(list) + 1) / 2; i++) {
        const int index = in->operation->results + i;
        operand *owner = &in->operands[index < in->num_operands ? index : 0];
        *((bool *)owner + flag_offset) = list[2 * i] == '1';
    }
    return true;
}

static bool read_number(const char *word, int *number) {
    char *end = NULL;
    *number = (int)strtol(word, &end, 0);
    return !*end;
}

static bool takes_dpp(const operation *op) {
    return op->execute == vector_operations[0].execute && op->sources[0] < T_u64;
}

static bool read_modifier(char *word, instruction *in) {
    operand *sources = in->operands + in->operation->results;
#define FLAGS(flag) (strip(&word, #flag ":[", "]") && read_flags(word, in, offsetof(operand, flag)))
#define NUMBER(prefix, suffix, field)                                                              \
    (strip(&word, prefix, suffix) && read_number(word, &in->field))
#define SELECTION(prefix, of) (strip(&word, prefix, "") && read_selection(word, of))
    if (IS_AMONG(word, "blgp:1")) /* other products permute B's lanes by it */
        return in->is_b_bf8 = strstr(in->operation->name, "f8f6f4");
    if (IS_AMONG(word, "cbsz:4"))
        return in->is_a_fp4 = strstr(in->operation->name, "mfma_scale");
    if (IS_AMONG(word, "blgp:4"))
        return in->is_b_fp4 = strstr(in->operation->name, "mfma_scale");
    /* There are no caches, and the other four are part of the operation or its default. */
    return IS_AMONG(word, "glc", "slc", "sc0", "sc1", "nt", "clamp", "lds", "offen",
                    "dst_unused:UNUSED_PAD") ||
           FLAGS(op_sel) || FLAGS(op_sel_hi) || FLAGS(neg_lo) || FLAGS(neg_hi) ||
           NUMBER("offset:", "", offsets[0]) || NUMBER("offset0:", "", offsets[0]) ||
           NUMBER("offset1:", "", offsets[1]) || NUMBER("bitop3:", "", truth_table) ||
           NUMBER("vmcnt(", ")", vmcnt) || NUMBER("lgkmcnt(", ")", lgkmcnt) ||
           strip(&word, "expcnt(", ")") || SELECTION("dst_sel:", in->operands) ||
           SELECTION("src0_sel:", sources) || SELECTION("src1_sel:", sources + 1) ||
           NUMBER("row_mask:", "", dpp.row_mask) || NUMBER("bank_mask:", "", dpp.bank_mask) ||
           NUMBER("bound_ctrl:", "", dpp.bound_ctrl) ||
           (takes_dpp(in->operation) && read_dpp_pattern(word, &in->dpp));
}

static void add_hidden_sources(instruction *in) {
    const operation *op = in->operation;
    const operand vcc = {.first = VCC, .count = 2};
    for (int i = in->num_operands - op->results; i < 3 && op->sources[i]; i++)
        in->operands[in->num_operands++] = op->sources[i] == T_bit ? vcc : in->operands[0];
    if (op->flags & HAS_HIDDEN_VCC)
        in->operands[in->num_operands++] = vcc;
}

static bool is_plain_source(const operation *op, const operand *o, type t) {
    return is_vector(o) && t != T_bit && !(op->flags & (IS_PACKED | IS_MIXED)) &&
           o->select_bits == 32 && !(o->select_shift || o->neg || o->neg_lo || o->abs || o->op_sel);
}

/* What would otherwise be worked out each time that the instruction runs. */
static void summarize_operands(instruction *in) {
    const operation *op = in->operation;
    for (const operand *o = in->operands; o < in->operands + in->num_operands; o++)
        for (int index = o->first; index < o->first + o->count; index++)
            add_register(&in->registers, index);
    for (int i = 0; i < 3 && op->sources[i]; i++)
        if (is_plain_source(op, &in->operands[op->results + i], op->sources[i]))
            in->plain_sources |= 1U << i;
}

static bool read_text(const kernel *k, char *text, instruction *in) {
    char *words[MAX_WORDS], *rest = NULL;
    int count = 0;
    for (char *word; count < MAX_WORDS && (word = strtok_r(text, " ", &rest)); text = NULL)
        words[count++] = word;
    const operation *op = in->operation = count ? find_operation(words, count) : NULL;
    if (!op)
        return false;
    for (int i = 0; i < MAX_OPERANDS; i++)
        in->operands[i] = (operand){.select_bits = 32, .op_sel_hi = op->flags & IS_PACKED};
    /* Commas part the operands, and modifiers follow the last. These have only modifiers. */
    bool is_operand = !IS_AMONG(op->name, "s_waitcnt", "buffer_wbl2", "buffer_inv");
    for (int i = 1; i < count; i++) {
        const bool has_comma = strip(&words[i], "", ",");
        const int source = in->num_operands - op->results;
        const type t = source >= 0 && source < 3 ? op->sources[source] : T_none;
        if (is_operand ? in->num_operands == MAX_OPERANDS ||
                             !read_operand(k, words[i], t, &in->operands[in->num_operands])
                       : !read_modifier(words[i], in))
            return false;
        in->num_operands += is_operand;
        is_operand = has_comma;
    }
    for (operand *o = in->operands; o < in->operands + in->num_operands; o++)
        if (op->flags & IS_MIXED && o->is_float && o->op_sel_hi)
            o->constant = f16_bits(f32_value((uint32_t)o->constant));
    if (strstr(op->name, "mfma_scale") && !(in->is_a_fp4 && in->is_b_fp4))
        return false;
    /* Its two sources' flags together choose a byte of the first. */
    if (IS_AMONG(op->name, "v_cvt_scalef32_pk_f32_fp4"))
        in->operands[1].select_shift = 8 * in->operands[1].op_sel + 16 * in->operands[2].op_sel;
    add_hidden_sources(in);
    summarize_operands(in);
    return true;
}

void decode_kernel(kernel *k) {
    if (!disassembler)
        prepare();
    k->instructions = must_allocate(k->code_bytes / 4, sizeof *k->instructions);
    k->index_at_word = must_allocate(k->code_bytes / 4, sizeof *k->index_at_word);
    memset(k->index_at_word, -1, k->code_bytes / 4 * sizeof *k->index_at_word);
    for (uint32_t at = 0; at < k->code_bytes;) {
        char text[TEXT_BYTES] = "";
        const uint32_t address = k->address + at;
        const size_t bytes = LLVMDisasmInstruction(disassembler, (uint8_t *)k->image + address,
                                                   k->code_bytes - at, address, text, sizeof text);
        char *start = text + strspn(text, " \t");
        for (char *end = strchr(start, '\0'); end > start && end[-1] == ' ';)
            *--end = '\0';
        k->index_at_word[at / 4] = k->num_instructions;
        instruction *in = &k->instructions[k->num_instructions++];
        *in = (instruction){.text = strdup(bytes ? start : "no instruction that LLVM knows"),
                            .address = address,
                            .bytes = (uint32_t)MAX(bytes, 4),
                            .vmcnt = -1,
                            .lgkmcnt = -1};
        if (!bytes || !read_text(k, start, in))
            in->operation = NULL;
        k->has_matrix_instruction |= in->operation && in->operation->flags & IS_MATRIX;
        at += in->bytes;
    }
}
