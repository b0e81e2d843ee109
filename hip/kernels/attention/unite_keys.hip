// The union of a group's lists, in a hash table in shared memory.
//
// The table keeps each run of neighbours in descending order, so where a slot ends up does not
// depend on which thread came first. The union's order, and with it attention's bits, is then
// repeatable.
#include "device/entry.h"
#include "device/scan.h"
#include "kernels/attention/sources/united.h"

namespace hipkv {

constexpr int UNITE_THREADS = 512, UNITE_BATCH = 4;
constexpr int LOG2_CELLS = 13, CELLS = 1 << LOG2_CELLS;
// Each wave adds one more batch before it sees that these are exceeded, and a cell must stay empty.
constexpr int MOST_FILLED = CELLS - UNITE_THREADS * (UNITE_BATCH + 1);
// Long lists take several passes, each over the slots that hash to it.
constexpr int PASS_KEYS = MOST_FILLED / 2, MOST_PASSES = 16;

struct union_table {
    uint32_t cells[CELLS]; // a slot plus 1, or 0
    uint32_t masks[CELLS / 4];
    uint32_t filled, listed, has_failed;
    scan_memory<UNITE_THREADS> scan;
};

struct key_uniter {
    union_table &table = shared_memory<union_table>();
    const hk_unite_keys_params &params;
    const hk_key_list &list;
    const int32_t first_token, tokens;
    int32_t passes = 1;

    HK_DEVICE key_uniter(const hk_unite_keys_params &all, int which, int32_t token)
        : params(all), list(all.lists[which]), first_token(token),
          tokens((int32_t)lesser<int64_t>(all.rows.count - token, all.group_tokens)) {}

    static HK_DEVICE uint32_t home_of(uint32_t key) {
        return key * 0x9E3779B1U >> (32 - LOG2_CELLS);
    }
    HK_DEVICE int pass_of(uint32_t key) const {
        return (int)((key * 0x85EBCA6BU >> 16) * passes >> 16);
    }
    HK_DEVICE void fail() const { or_in_shared(&table.has_failed, 1); }

    // Calls take(token, key) for each entry of the pass. A wave stops if after_batch() is false.
    template <typename Take, typename AfterBatch>
    HK_DEVICE void for_each_key(int pass, Take take, AfterBatch after_batch) const {
        NO_UNROLL
        for (int token = 0; token < tokens; token++) {
            const key_range range = entries_of(list, params.rows, first_token + token);
            NO_UNROLL
            for (int first = 0; first < range.length; first += UNITE_BATCH * UNITE_THREADS) {
                int64_t slots[UNITE_BATCH];
                for_each<UNITE_BATCH>([&](int i) {
                    const int position = first + i * UNITE_THREADS + thread_index();
                    slots[i] =
                        position < range.length
                            ? load_index(list.entries, first_token + token, range.start + position)
                            : -1;
                });
                for_each<UNITE_BATCH>([&](int i) {
                    const uint32_t key = (uint32_t)slots[i] + 1;
                    if (slots[i] >= list.entry_bound)
                        fail();
                    else if (slots[i] >= 0 && pass_of(key) == pass)
                        take(token, key);
                });
                if (!after_batch())
                    return;
            }
        }
    }

    // A key takes the first cell that holds no greater one, whose own key moves on.
    HK_DEVICE void insert_keys(int pass) const {
        uint32_t filled = 0;
        const auto insert = [&](int, uint32_t key) {
            for (uint32_t cell = home_of(key);; cell = (cell + 1) % CELLS) {
                const uint32_t found = max_in_shared(&table.cells[cell], key);
                filled += found == 0;
                if (found == 0 || found == key)
                    return;
                key = lesser(found, key);
            }
        };
        for_each_key(pass, insert, [&] {
            uint32_t total = wave_sum(filled);
            filled = 0;
            if (lane_index() == 0)
                total += add_to_shared(&table.filled, total);
            return !wave_any(total > MOST_FILLED);
        });
    }

    // A slot that one token lists twice counts twice, which no mask can say.
    HK_DEVICE void mark_keys(int pass) const {
        uint32_t listed = 0;
        const auto mark = [&](int token, uint32_t key) {
            uint32_t cell = home_of(key);
            while (table.cells[cell] > key)
                cell = (cell + 1) % CELLS;
            const uint32_t runs = ((1U << params.token_runs) - 1)
                                  << token * params.token_runs << cell % 4 * 8;
            if (or_in_shared(&table.masks[cell / 4], runs) & runs)
                fail();
            listed++;
        };
        for_each_key(pass, mark, [] { return true; });
        listed = wave_sum(listed);
        if (lane_index() == 0)
            add_to_shared(&table.listed, listed);
    }

    // Each wave has a run of cells.
    HK_DEVICE void write_keys(uint32_t *words, uint32_t position) const {
        constexpr int STEPS = CELLS / UNITE_THREADS;
        const int first = wave_index() * STEPS * WAVE_SIZE + lane_index();
        uint32_t count = 0;
        for_each<STEPS>([&](int step) { count += table.cells[first + step * WAVE_SIZE] != 0; });
        position += wave_shuffle(block_prefix_sum(table.scan, count).before, 0);
        NO_UNROLL
        for (int cell = first; cell < first + STEPS * WAVE_SIZE; cell += WAVE_SIZE) {
            const uint32_t key = table.cells[cell];
            const uint64_t filled = wave_ballot(key != 0);
            const uint32_t own =
                position + count_bits(filled & ((uint64_t{1} << lane_index()) - 1));
            position += count_bits(filled);
            if (key == 0)
                continue;
            uint32_t *slot = words + union_slot_word(own);
            *slot = key - 1;
            store((char *)(slot + slot_to_mask_words(own)) + own % 4,
                  (uint8_t)(table.masks[cell / 4] >> cell % 4 * 8));
        }
    }

    // Whether the group may have a union at all.
    HK_DEVICE bool choose_passes() {
        if (first_token + tokens > live_rows(params.rows))
            return false;
        bool has_fault = false;
        int32_t longest = 1;
        NO_UNROLL
        for (int token = 0; token < tokens; token++)
            longest =
                greater(longest, checked_entries_of(list, first_token + token, has_fault).length);
        passes = (longest - 1) / PASS_KEYS + 1;
        return !has_fault && passes <= MOST_PASSES;
    }

    HK_DEVICE hk_union_header unite(const hk_view &unions) {
        if (!choose_passes())
            return {};
        auto *words =
            reinterpret_cast<uint32_t *>(element_at(unions, first_token)) + HK_UNION_HEADER_WORDS;
        int32_t length = 0;
        if (thread_index() == 0)
            table.listed = table.has_failed = 0;
        NO_UNROLL
        for (int pass = 0; pass < passes; pass++) {
            block_barrier();
            for_each<CELLS / UNITE_THREADS>(
                [&](int i) { table.cells[i * UNITE_THREADS + thread_index()] = 0; });
            for_each<CELLS / UNITE_THREADS / 4>(
                [&](int i) { table.masks[i * UNITE_THREADS + thread_index()] = 0; });
            if (thread_index() == 0)
                table.filled = 0;
            block_barrier();
            insert_keys(pass);
            block_barrier();
            const auto filled = (int32_t)table.filled;
            if (filled > lesser(MOST_FILLED, union_capacity(unions, tokens) - length))
                return {};
            mark_keys(pass);
            write_keys(words, length);
            length += filled;
        }
        return {table.has_failed ? 0 : union_mark(tokens, params.token_runs), first_token, length,
                (int32_t)table.listed};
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
