// The gather of the CDNA loop for fp8 products, which moves a cache's codes as they are.
#ifndef HK_KERNELS_ATTENTION_LOOPS_CDNA_CODE_GATHER_H
#define HK_KERNELS_ATTENTION_LOOPS_CDNA_CODE_GATHER_H

#include "kernels/attention/loops/cdna_finder.h"
#include "target/amd/direct_loads.h"

namespace hipkv {

// Each 16 keys lie in slabs of 64 codes, which one direct load fills. The padding and the order of
// the chunks keep reads along rows and along columns free of bank conflicts.
template <int KEYS, int WIDTH>
struct alignas(16) code_tile {
    static constexpr int SLABS = WIDTH / 64;
    struct {
        char slabs[SLABS][16 + 1][64], padding[16];
    } groups[KEYS / 16];
    run_mask masks[KEYS];

    static HK_DEVICE unsigned place_of(unsigned key, unsigned chunk) {
        return chunk % 4 ^ ((key ^ key >> 1) & 2);
    }

    // Keep what is constant in first_key, a multiple of 16, and in first_slab.
    HK_DEVICE char *at(int first_key, unsigned key, int first_slab, unsigned chunk) {
        const unsigned offset = key / 16 * sizeof groups[0] + key % 16 * 64 +
                                chunk / 4 * sizeof groups[0].slabs[0] + 16 * place_of(key, chunk);
        return groups[first_key / 16].slabs[first_slab][0] + offset;
    }
};

// For each tile call find_next, move(0) to move(MOVES - 1) and end_tile, and wait_for_direct_loads
// before the barrier. Without direct loads, the next tile waits in registers.
template <int KEYS, int WIDTH>
struct cdna_code_gather : cdna_finder<KEYS, true> {
    using finder = cdna_finder<KEYS, true>;
    using tile_type = code_tile<KEYS, WIDTH>;
    static constexpr int KEY_LANES = finder::WAVE_KEYS < 16 ? 8 : 4, PASS_KEYS = 64 / KEY_LANES,
                         PASSES = finder::WAVE_KEYS / PASS_KEYS;
    static constexpr int CHUNKS = WIDTH / 16, STEPS = (CHUNKS + KEY_LANES - 1) / KEY_LANES,
                         MOVES = PASSES * STEPS;

    HK_DEVICE cdna_code_gather(const hk_attention_params &params, const kv_split &split)
        : finder(params, split), is_aligned(params.lists[0].cache.is_aligned) {
        if constexpr (!HAS_DIRECT_LOADS) {
            find_next();
            for_each<MOVES>([&](int i) { fetch(i / STEPS, i % STEPS); });
        }
    }

    HK_DEVICE void find_next() {
        finder::go_to_next_tile();
        for_each<PASSES>([&](int pass) { found[pass] = finder::find(wave_key(pass)); });
    }

    HK_DEVICE void move(int index, tile_type &to) {
        const int pass = index / STEPS, step = index % STEPS;
        if (index == 0)
            begin_tile(to);
        if constexpr (HAS_DIRECT_LOADS) {
            load_directly(to.at(first_key(pass), 0, step, 0), sources[pass] + 64 * step);
        } else {
            store(to.at(0, key(pass), step * KEY_LANES / 4, part_in(step)), held[pass][step]);
            fetch(pass, step);
        }
    }

    HK_DEVICE void end_tile(tile_type &to) {
        // The direct loads then brought only zeros.
        if (HAS_DIRECT_LOADS && __builtin_expect(!is_aligned, 0)) {
            wait_for_direct_loads();
            wave_barrier();
            for_each<PASSES>([&](int pass) {
                NO_UNROLL
                for (unsigned chunk = part(); chunk < CHUNKS; chunk += KEY_LANES)
                    store(to.at(0, key(pass), 0, chunk),
                          load_global<bytes16>(found[pass].row + 16 * chunk));
            });
        }
    }

  private:
    static HK_DEVICE unsigned part() { return (unsigned)lane_index() % KEY_LANES; }
    // Lanes past the row's end repeat their neighbours' work.
    static HK_DEVICE unsigned part_in(int step) {
        return (step + 1) * KEY_LANES > CHUNKS ? part() % 4 : part();
    }
    static HK_DEVICE unsigned wave_key(int pass) {
        return PASS_KEYS * pass + (unsigned)lane_index() / KEY_LANES;
    }
    HK_DEVICE int first_key(int pass) const { return finder::WAVE_KEYS * wave + PASS_KEYS * pass; }
    HK_DEVICE unsigned key(int pass) const { return finder::WAVE_KEYS * wave + wave_key(pass); }

    HK_DEVICE void begin_tile(tile_type &to) {
        for_each<PASSES>([&](int pass) {
            to.masks[key(pass)] =
                (run_mask)(HAS_DIRECT_LOADS ? found[pass].mask : held_masks[pass]);
            // The shuffles that found the row pass through LDS, so they must be over.
            if constexpr (HAS_DIRECT_LOADS)
                keep_in_place(sources[pass] = either(is_aligned, found[pass].row, zero_bytes()) +
                                              16 * tile_type::place_of(key(pass), part()));
        });
        begin_direct_loads();
    }

    HK_DEVICE void fetch(int pass, int step) {
        held_masks[pass] = found[pass].mask;
        held[pass][step] =
            load_global<bytes16>(found[pass].row + 16 * part_in(step) + 16 * KEY_LANES * step);
    }

    const bool is_aligned;
    const int wave = wave_index();
    typename finder::found_key found[PASSES];
    const char *sources[PASSES]; // of the direct loads
    uint32_t held_masks[PASSES] = {};
    bytes16 held[PASSES][STEPS];
};

} // namespace hipkv

#endif
