// Exact top-k: see topk.h for the levels, and radix_select.h for a block's work.
#include "params/select/topk.h"

#include <hipkv/topk.h>

#include "device/entry.h"
#include "device/formats/16bit.h"
#include "kernels/select/expansion.h"
#include "kernels/select/radix_select.h"

namespace hipkv {

template <int THREADS>
struct topk_memory {
    union {
        typename radix_select<THREADS>::shared radix;
        uint64_t entries[HIPKV_MAX_TOPK];
    };
    uint16_t positions[HIPKV_MAX_TOPK];
};

struct segment {
    int32_t row;   // of the candidates
    int32_t index; // in its row
    int32_t first_column, first_position;
    int32_t count; // negative if there is no such segment
    bool is_whole_row;
    int32_t row_length;
};

HK_DEVICE uint32_t segments_in(uint32_t length) {
    return (length + HK_TOPK_SEGMENT - 1) / HK_TOPK_SEGMENT;
}

// A row's segments are of one size, but for the last.
HK_DEVICE segment segment_of(const hk_topk_params &p, int32_t block) {
    const auto [row, index] = hk_divide(block, p.segments);
    const column_range range = range_of(p.ranges, p.rows, p.first_row + row);
    int32_t length = range.end - range.start;
    NO_UNROLL
    for (int level = 0; level < p.level; level++)
        length = length > HK_TOPK_SEGMENT ? (int32_t)segments_in(length) * p.k : -1;
    const int32_t start = p.level ? 0 : range.start;
    if (length <= HK_TOPK_SEGMENT)
        return {row, 0, start, 0, index ? -1 : length, true, length};
    const int32_t size = (int32_t)((length - 1) / segments_in(length) / 32 + 1) * 32;
    const int32_t first = index * size;
    const bool is_there = (uint32_t)index < segments_in(length);
    const int32_t count = is_there ? greater(lesser(size, length - first), 0) : -1;
    return {row, index, start + first, first, count, false, length};
}

HK_DEVICE int32_t id_at(const hk_topk_params &p, const segment &part, int position) {
    if (!p.given.ids.data)
        return part.first_position + position;
    return load<int32_t>(element_at(p.given.ids, part.row, part.first_column + position));
}

template <bool IS_USUAL>
HK_DEVICE uint32_t key_for(const hk_topk_params &p, const segment &part, int position,
                           uint32_t loaded) {
    if constexpr (IS_USUAL)
        return key_of(loaded);
    const hipkv_dtype dtype = p.given.scores.dtype;
    const float score = either(dtype == HIPKV_FP32, bits_as<float>(loaded),
                               either(dtype == HIPKV_FP16, unpack_16bit(HIPKV_FP16, loaded, 0),
                                      unpack_16bit(HIPKV_BF16, loaded, 0)));
    const int32_t in_row = part.first_position + position;
    const bool is_forced = position < part.count &&
                           (in_row < p.first_keys || in_row >= part.row_length - p.latest_keys);
    return key_of(bits_as<uint32_t>(either(is_forced, FLOAT_INFINITY, score)));
}

template <bool IS_USUAL>
HK_DEVICE uint32_t load_key(const hk_topk_params &p, const segment &part, int position) {
    const char *from = element_at(p.given.scores, part.row, part.first_column + position);
    const bool is_fp32 = IS_USUAL || p.given.scores.dtype == HIPKV_FP32;
    return key_for<IS_USUAL>(p, part, position,
                             is_fp32 ? load<uint32_t>(from) : load<uint16_t>(from));
}

template <bool IS_USUAL, int THREADS>
HK_DEVICE void load_scores(const hk_topk_params &p, const segment &part,
                           radix_select<THREADS> &select) {
    const int64_t stride = p.given.scores.strides[1];
    const char *from = element_at(p.given.scores, part.row, part.first_column + thread_index());
    const int left = part.count - thread_index();
    const auto load_strided = [&](auto element) {
        select.for_each([&](int i) {
            select.keys[i] = i * THREADS < left ? load<decltype(element)>(from) : NAN_BITS;
            from += stride * THREADS;
        });
    };
    // The low half of NAN_BITS is NaN in both 16-bit types.
    if (!IS_USUAL && p.given.scores.dtype != HIPKV_FP32)
        load_strided(uint16_t{});
    else if (IS_USUAL && stride == sizeof(float))
        select.for_each([&](int i) {
            select.keys[i] =
                i * THREADS < left ? load<uint32_t>(from + sizeof(float) * i * THREADS) : NAN_BITS;
        });
    else
        load_strided(uint32_t{});
}

// Makes the keys of padding NaN's.
template <int THREADS>
HK_DEVICE void drop_negative_ids(const hk_topk_params &p, const segment &part,
                                 radix_select<THREADS> &select) {
    const char *from = element_at(p.given.ids, part.row, part.first_column + thread_index());
    select.for_each([&](int i) {
        if (select.keys[i] >= LEAST_KEY && load<int32_t>(from) < 0)
            select.keys[i] = 0;
        from += p.given.ids.strides[1] * THREADS;
    });
}

// Fills memory.positions, and returns how many.
template <bool HAS_CALLER_IDS, bool IS_USUAL, int THREADS>
HK_DEVICE int choose(const hk_topk_params &p, const segment &part, topk_memory<THREADS> &memory) {
    radix_select<THREADS> select = {memory.radix, part.count, {}};
    load_scores<IS_USUAL>(p, part, select);
    select.clear_counts();
    block_barrier();
    select.for_each([&](int i) {
        select.keys[i] = key_for<IS_USUAL>(p, part, i * THREADS + thread_index(), select.keys[i]);
    });
    if constexpr (HAS_CALLER_IDS)
        drop_negative_ids(p, part, select);
    threshold found = select.find_threshold(p.k);
    if (HAS_CALLER_IDS && found.splits_a_tie()) {
        // A second search, in which the tied keys order by id.
        select.for_each([&](int i) {
            uint32_t &key = select.keys[i];
            key = key == found.least ? UINT32_MAX - 1 - id_at(p, part, i * THREADS + thread_index())
                  : key > found.least ? UINT32_MAX
                                      : 0;
        });
        found = select.find_threshold(p.k);
    }
    return select.list_chosen(found, memory.positions);
}

// A bitonic sort in which every exchange ascends, so that the count need be no power of two.
template <int THREADS>
HK_DEVICE void sort_ascending(uint64_t *entries, int count) {
    for (int run = 1; run < count; run *= 2)
        for (int distance = run; distance > 0; distance /= 2) {
            for (int pair = thread_index();; pair += THREADS) {
                const int low = 2 * pair - (pair & (distance - 1));
                const int high = low ^ (distance == run ? 2 * run - 1 : distance);
                if (low >= count)
                    break;
                if (high >= count)
                    continue;
                const uint64_t a = entries[low], b = entries[high];
                entries[low] = lesser(a, b);
                entries[high] = greater(a, b);
            }
            block_barrier();
        }
}

struct candidate {
    uint32_t key;
    int32_t id;
};

HK_DEVICE uint64_t sort_entry_of(bool is_by_score, candidate chosen) {
    const uint64_t rank = ~chosen.key, id = (uint32_t)chosen.id;
    return is_by_score ? rank << 32 | id : id << 32 | rank;
}

HK_DEVICE candidate candidate_of(bool is_by_score, uint64_t entry) {
    const uint32_t high = (uint32_t)(entry >> 32), low = (uint32_t)entry;
    return {~(is_by_score ? high : low), (int32_t)(is_by_score ? low : high)};
}

// Every row has a count, which goes with its first column.
template <int THREADS, typename IdOf>
HK_DEVICE void expand(const hk_expand_params &p, int32_t row, IdOf id_of) {
    constexpr int AT_ONCE = THREADS < 1024 ? 4 : 2;
    const row_expansion expansion(p, row);
    NO_UNROLL
    for (int32_t first = thread_index(); first < greater(p.width, 1); first += AT_ONCE * THREADS)
        expansion.write<AT_ONCE>(first, THREADS, id_of);
}

template <int THREADS, bool HAS_CALLER_IDS, bool IS_USUAL>
__global__ void HK_LAUNCH_BOUNDS(THREADS, (THREADS * THREAD_KEYS == HK_TOPK_SEGMENT ? 1 : 3))
    topk(HK_KERNEL_ARGUMENT hk_topk_params p, int64_t first_block) {
    auto &memory = shared_memory<topk_memory<THREADS>>();
    const segment part = segment_of(p, (int32_t)begin_block(p, first_block));
    if (part.count < 0)
        return;
    const bool is_listed =
        part.count == 0 || (p.lists_short_rows && p.level == 0 && part.count <= p.k);
    const int count = is_listed ? part.count : choose<HAS_CALLER_IDS, IS_USUAL>(p, part, memory);

    const hk_candidates &to = part.is_whole_row ? p.chosen : p.next;
    const bool is_sorted = part.is_whole_row && (p.is_by_score || HAS_CALLER_IDS);
    const auto unsorted = [&](int rank) -> candidate {
        const int position = is_listed ? rank : memory.positions[rank];
        return {is_sorted || to.scores.data ? load_key<IS_USUAL>(p, part, position) : 0,
                id_at(p, part, position)};
    };
    if (is_sorted) {
        for (int rank = thread_index(); rank < count; rank += THREADS)
            memory.entries[rank] = sort_entry_of(p.is_by_score, unsorted(rank));
        block_barrier();
        sort_ascending<THREADS>(memory.entries, count);
    }
    // The next level must not choose padding. The key below -inf's is that of a NaN, both ways.
    const candidate padding = {part.is_whole_row ? LEAST_KEY : LEAST_KEY - 1, -1};
    const auto chosen_at = [&](int rank) {
        return rank >= count ? padding
               : is_sorted   ? candidate_of(p.is_by_score, memory.entries[rank])
                             : unsorted(rank);
    };
    if (to.ids.data || to.scores.data)
        for (int rank = thread_index(); rank < p.k; rank += THREADS) {
            const candidate chosen = chosen_at(rank);
            const int column = part.index * p.k + rank;
            if (to.ids.data)
                store_index(to.ids, part.row, column, chosen.id);
            if (to.scores.data)
                store(element_at(to.scores, part.row, column), score_bits_of(chosen.key));
        }
    if (!HAS_CALLER_IDS && p.expansion.k && part.is_whole_row)
        expand<THREADS>(p.expansion, p.first_row + part.row,
                        [&](int rank) { return chosen_at(rank).id; });
}

} // namespace hipkv

#define TOPK_KERNEL(name, segment, ...)                                                            \
    HK_KERNEL(name, (segment) / hipkv::THREAD_KEYS,                                                \
              sizeof(hipkv::topk_memory<(segment) / hipkv::THREAD_KEYS>),                          \
              hipkv::topk<(segment) / hipkv::THREAD_KEYS, __VA_ARGS__>)
#define TOPK_KERNELS(name, ...)                                                                    \
    {TOPK_KERNEL(name, __VA_ARGS__, true), TOPK_KERNEL(name "_general", __VA_ARGS__, false)}

hk_kernel hk_topk_kernels[] = TOPK_KERNELS("topk", HK_TOPK_SEGMENT, false);
hk_kernel hk_topk_short_kernels[] = TOPK_KERNELS("topk_short", HK_TOPK_SHORT_SEGMENT, false);
hk_kernel hk_topk_with_ids_kernels[] = TOPK_KERNELS("topk_with_ids", HK_TOPK_SEGMENT, true);
