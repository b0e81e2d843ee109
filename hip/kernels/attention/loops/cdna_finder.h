// Finds the cache rows of a wave's quarter of each tile. That takes a long chain of instructions,
// so its lanes find the keys of several tiles at once. The four waves begin at FIRST_WAVE.
#ifndef HK_KERNELS_ATTENTION_LOOPS_CDNA_FINDER_H
#define HK_KERNELS_ATTENTION_LOOPS_CDNA_FINDER_H

#include "kernels/attention/sources/reader.h"

namespace hipkv {

template <int TILE_KEYS, bool HAS_ONE_LIST = false, int FIRST_WAVE = 0>
struct cdna_finder {
    static constexpr unsigned WAVE_KEYS = TILE_KEYS / 4;

    HK_DEVICE cdna_finder(const hk_attention_params &params, const kv_split &split)
        : source(params, split) {}

    HK_DEVICE int tiles() const { return source.tiles(); }
    HK_DEVICE void report_faults() const { source.report_faults(); }

  protected:
    struct found_key {
        const char *row, *scales;
        uint32_t mask;
    };

    HK_DEVICE void go_to_next_tile() {
        if (__builtin_expect(++tile % TILES_AT_ONCE == 0, 0)) {
            source.advance(tile + own_tile(), own_key(), TILES_AT_ONCE, next, own);
            // Padding is read from zeros, so that no load has a condition.
            if (!own.mask)
                own.row = own.scales = zero_bytes();
        }
    }

    HK_DEVICE const hk_cache_view &cache_of_tile() const { return source.cache((int)tile); }

    // One of the wave's keys.
    template <bool WITH_SCALES = false>
    HK_DEVICE found_key find(unsigned key) const {
        const int finder = tile % TILES_AT_ONCE * WAVE_KEYS + key;
        return {wave_shuffle(own.row, finder),
                WITH_SCALES ? wave_shuffle(own.scales, finder) : nullptr,
                wave_shuffle<WAVE_SIZE, uint32_t>(own.mask, finder)};
    }

  private:
    using reader = key_reader<TILE_KEYS, HAS_ONE_LIST>;
    static constexpr unsigned TILES_AT_ONCE = 64 / WAVE_KEYS;

    static HK_DEVICE unsigned own_tile() { return lane_index() / WAVE_KEYS; }
    static HK_DEVICE unsigned own_key() {
        return WAVE_KEYS * (wave_index() - FIRST_WAVE) + lane_index() % WAVE_KEYS;
    }

    reader source;
    typename reader::pending next = source.look_ahead(own_tile(), own_key());
    unsigned tile = -1;
    key_location own = {};
};

} // namespace hipkv

#endif
