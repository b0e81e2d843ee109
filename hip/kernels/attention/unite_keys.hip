// The union of a group's lists, through a hash table in shared memory.
//
// Where a slot ends up in the table depends on which thread came first. So the union takes its
// order from the lists: the first token's slots, then those that the second adds, and so on.
// Attention's bits are then repeatable.
#include "device/entry.h"
#include "device/scan.h"
#include "kernels/attention/sources/united.h"

namespace hipkv {

// In a round, each thread has UNITE_BATCH consecutive entries of one token.
constexpr int UNITE_THREADS = 256, UNITE_BATCH = 8, ROUND_KEYS = UNITE_THREADS * UNITE_BATCH;
constexpr int LOG2_CELLS = 13, CELLS = 1 << LOG2_CELLS;
// One more round is added before these are seen to be exceeded, and a cell must stay empty.
constexpr int MOST_FILLED = CELLS - ROUND_KEYS - 512;
// Long lists take several passes, each over the slots that hash to it.
constexpr int PASS_KEYS = MOST_FILLED / 2, MOST_PASSES = 16;
constexpr int LEAST_SAMPLE = 256;

struct union_table {
    alignas(16) uint32_t cells[CELLS]; // a slot plus 1, or 0
    uint32_t masks[CELLS / 4];
    uint16_t filled_cells[MOST_FILLED]; // in the union's order
    scan_rounds<UNITE_THREADS> scans;
};

struct key_uniter {
    using batch = packet<uint32_t, UNITE_BATCH>; // as in the cells, or FAULT
    static constexpr uint32_t FAULT = UINT32_MAX;
    // A prefix sum has three counts: of new keys, of listed ones, and of waves that failed.
    static constexpr int COUNT_BITS = 12, COUNT_MASK = (1 << COUNT_BITS) - 1;
    static_assert(ROUND_KEYS <= COUNT_MASK);

    union_table &table = shared_memory<union_table>();
    const hk_unite_keys_params &params;
    const hk_key_list &list;
    const int32_t first_token, tokens;
    int32_t passes = 1, listed = 0;
    unsigned rounds = 0;

    HK_DEVICE key_uniter(const hk_unite_keys_params &all, int which, int32_t token)
        : params(all), list(all.lists[which]), first_token(token),
          tokens((int32_t)lesser<int64_t>(all.rows.count - token, all.group_tokens)) {}

    HK_DEVICE uint32_t key_of(int64_t slot) const {
        return slot < 0 ? 0 : slot < list.entry_bound ? (uint32_t)slot + 1 : FAULT;
    }

    HK_DEVICE batch load_keys(int token, key_range range, int32_t first) const {
        const int32_t own = first + thread_index() * UNITE_BATCH, left = range.length - own;
        const char *at = element_at(list.entries, first_token + token, (int64_t)range.start + own);
        batch keys;
        if (list.entries.dtype == HIPKV_INT32 && list.entries.strides[1] == 4)
            for_each<UNITE_BATCH>(
                [&](int i) { keys.at[i] = key_of(i < left ? load<int32_t>(at + 4 * i) : -1); });
        else
            for_each<UNITE_BATCH>([&](int i) {
                keys.at[i] = key_of(i < left ? load_index(list.entries, first_token + token,
                                                          (int64_t)range.start + own + i)
                                             : -1);
            });
        return keys;
    }

    HK_DEVICE bool is_in_pass(uint32_t key, int pass) const {
        return (int)((key * 0x85EBCA6BU >> 16) * passes >> 16) == pass;
    }

    // Returns whether the group can still have a union. It cannot if a token lists a slot twice,
    // which counts twice and which no mask can say.
    HK_DEVICE bool add_round(int token, batch keys, int pass, int32_t most, int32_t &filled) {
        bool has_failed = false;
        uint32_t cells[UNITE_BATCH], found[UNITE_BATCH], is_new = 0, counts = 0;
        for_each<UNITE_BATCH>([&](int i) {
            has_failed |= keys.at[i] == FAULT;
            keys.at[i] = passes == 1 || is_in_pass(keys.at[i], pass) ? keys.at[i] : 0;
            cells[i] = keys.at[i] * 0x9E3779B1U >> (32 - LOG2_CELLS);
            found[i] = keys.at[i] ? swap_if_zero_in_shared(&table.cells[cells[i]], keys.at[i]) : 0;
        });
        // The vote keeps a wave's lanes together, which a loop of their own would not.
        NO_UNROLL
        for (bool is_probing = true; wave_any(is_probing);) {
            is_probing = false;
            for_each<UNITE_BATCH>([&](int i) {
                if (!found[i] || found[i] == keys.at[i])
                    return;
                is_probing = true;
                cells[i] = (cells[i] + (keys.at[i] * 0x85EBCA6BU >> (32 - LOG2_CELLS) | 1)) % CELLS;
                found[i] = swap_if_zero_in_shared(&table.cells[cells[i]], keys.at[i]);
            });
        }
        const uint32_t runs = ((1U << params.token_runs) - 1) << token * params.token_runs;
        for_each<UNITE_BATCH>([&](int i) {
            const uint32_t mask = keys.at[i] ? runs << cells[i] % 4 * 8 : 0;
            if (mask)
                has_failed |= or_in_shared(&table.masks[cells[i] / 4], mask) & mask;
            is_new |= (uint32_t)(mask && !found[i]) << i;
            counts += mask ? 1 << COUNT_BITS : 0;
        });
        counts += count_bits(is_new) +
                  (wave_any(has_failed) && lane_index() == 0 ? 1 << 2 * COUNT_BITS : 0);
        const prefix_sum sum = block_prefix_sum(table.scans[rounds++ % 2], counts);
        const auto added = (int32_t)(sum.total & COUNT_MASK),
                   seen = (int32_t)(sum.total >> COUNT_BITS & COUNT_MASK);
        // A full table is slow, so rows that share next to nothing give up early.
        const bool is_hopeless =
            filled >= seen && token > 0 && seen >= LEAST_SAMPLE && 8 * added > 7 * seen;
        int32_t position = filled + (int32_t)(sum.before & COUNT_MASK);
        filled += added;
        listed += seen;
        if (sum.total >> 2 * COUNT_BITS || filled > most || is_hopeless)
            return false;
        for_each<UNITE_BATCH>([&](int i) {
            if (is_new >> i & 1)
                table.filled_cells[position++] = (uint16_t)cells[i];
        });
        return true;
    }

    // A token's first entries are loaded while the token before is added.
    HK_DEVICE bool fill_table(int pass, int32_t most, int32_t &filled) {
        key_range range = entries_of(list, params.rows, first_token);
        batch keys = load_keys(0, range, 0);
        block_barrier();
        for_each<(CELLS + CELLS / 4) / 4 / UNITE_THREADS>([&](int i) {
            store((char *)&table + 16 * (i * UNITE_THREADS + thread_index()), bytes16{});
        });
        block_barrier();
        NO_UNROLL
        for (int token = 0, first = 0; token < tokens;) {
            const int own_token = token;
            const batch own = keys;
            if ((first += ROUND_KEYS) >= range.length) {
                first = 0;
                range = ++token < tokens ? entries_of(list, params.rows, first_token + token)
                                         : key_range{};
            }
            keys = load_keys(token, range, first);
            if (!add_round(own_token, own, pass, most, filled))
                return false;
        }
        block_barrier();
        return true;
    }

    static HK_DEVICE void store_mask(uint32_t *words, uint32_t position, uint8_t mask) {
        uint32_t *word = words + union_slot_word(position) + slot_to_mask_words(position);
        store((char *)word + position % 4, mask);
    }

    HK_DEVICE void write_keys(uint32_t *words, uint32_t first_position, int32_t count) const {
        NO_UNROLL
        for (int32_t i = thread_index(); i < count; i += UNITE_THREADS) {
            const uint32_t cell = table.filled_cells[i], position = first_position + i;
            words[union_slot_word(position)] = table.cells[cell] - 1;
            store_mask(words, position, load<uint8_t>((char *)table.masks + cell));
        }
    }

    // Whether the group may have a union at all.
    HK_DEVICE bool choose_passes() {
        if (first_token + tokens > live_rows(params.rows))
            return false;
        bool has_fault = false;
        const int32_t length =
            checked_entries_of(list, first_token + lesser(lane_index(), tokens - 1), has_fault)
                .length;
        passes = (greater(wave_greatest(length), 1) - 1) / PASS_KEYS + 1;
        return !wave_any(has_fault) && passes <= MOST_PASSES;
    }

    HK_DEVICE hk_union_header unite(const hk_view &unions) {
        // A call with other groups must not find an older union here.
        if (thread_index() > 0 && thread_index() < tokens)
            store(element_at(unions, first_token + thread_index()), int32_t{0});
        if (!choose_passes())
            return {};
        auto *words =
            reinterpret_cast<uint32_t *>(element_at(unions, first_token)) + HK_UNION_HEADER_WORDS;
        int32_t length = 0;
        NO_UNROLL
        for (int pass = 0; pass < passes; pass++) {
            int32_t filled = 0;
            if (!fill_table(pass, lesser(MOST_FILLED, union_capacity(unions, tokens) - length),
                            filled))
                return {};
            write_keys(words, length, filled);
            length += filled;
        }
        // Attention reads the masks as whole words.
        if (const uint32_t spare = length + thread_index(); spare < (length + 3U) / 4 * 4)
            store_mask(words, spare, 0);
        return {union_mark(tokens, params.token_runs), first_token, length, listed};
    }
};

__global__ void HK_LAUNCH_BOUNDS(UNITE_THREADS, 1)
    unite_keys(HK_KERNEL_ARGUMENT hk_unite_keys_params params, int64_t first_block) {
    const int64_t block = begin_block(params, first_block);
    const int list = (int)block & (params.num_lists - 1);
    const auto token = (int32_t)(block >> (params.num_lists - 1)) * params.group_tokens;
    const hk_union_header header = key_uniter(params, list, token).unite(params.unions[list]);
    if (thread_index() == 0)
        store(element_at(params.unions[list], token), header);
}

} // namespace hipkv

hk_kernel hk_unite_keys_kernel =
    HK_KERNEL("unite_keys", hipkv::UNITE_THREADS, sizeof(hipkv::union_table), hipkv::unite_keys);
