// Gathers a split's keys into shared memory: a key source finds the rows, and a codec loads them.
//
// Tiles go through find, start and finish in order, with other work between. Rows that are padding
// become zeros, since a weight of 0 would not cancel a NaN.
#ifndef HK_KERNELS_ATTENTION_GATHER_H
#define HK_KERNELS_ATTENTION_GATHER_H

#include "kernels/attention/codecs/codec.h"
#include "kernels/attention/sources/reader.h"

namespace hipkv {

template <int THREADS, int KEYS, typename Codec, bool IS_ANEW = false>
struct key_gather {
    using filler = tile_filler<THREADS, KEYS, Codec::TILE_WIDTH, IS_ANEW>;
    using loader = typename Codec::template loader<filler>;
    using in_flight = typename loader::in_flight;
    using k_tile = tile<KEYS, Codec::TILE_WIDTH>;
    using k_scales = typename Codec::template scales<KEYS>;
    // Otherwise rows wait in registers between start and finish.
    static constexpr bool IS_ASYNC = HAS_ASYNC_COPY && Codec::IS_COPY;

    // A tile's place in shared memory.
    struct stage {
        k_tile &k;
        run_mask *masks;
        k_scales &scales;
    };

    HK_DEVICE key_gather(const hk_attention_params &params, const kv_split &split)
        : format(params.lists[0].cache), source(params, split),
          are_unlike(Codec::IS_MICROSCALED &&
                     (!hk_is_microscaled(&format) ||
                      !hk_is_microscaled(&params.lists[params.num_lists - 1].cache))) {}

    // Call this first. The address of the zeros is as cold as a parameter.
    static HK_DEVICE void warm() {
        if (!IS_ASYNC)
            settle((uintptr_t)zero_bytes());
    }

    HK_DEVICE int tiles() const { return source.tiles(); }
    HK_DEVICE void report_faults() const { source.report_faults(); }

    HK_DEVICE void find(unsigned index) {
        if (index % BATCH == 0) {
            source.advance(index + own_tile(), own_key(), BATCH, next, own);
            // Padding is read from zeros, so that no load has a condition.
            if (!IS_ASYNC && !(own.mask && is_aligned()))
                own.row = own.scales = zero_bytes();
            if (!Codec::IS_COPY && !own.scales)
                own.scales = own.row;
        }
    }

    // With IS_ASYNC this writes the tile, and the caller commits and waits for the copies. Without,
    // it has no branch among its loads, since each would make the compiler wait for those before.
    HK_DEVICE void start(unsigned index, in_flight &held, const stage &to, step_range steps = {}) {
        if constexpr (Codec::IS_MICROSCALED) {
            codec.fetch(source.cache(index), tile_rows{own, index}, held);
        } else if constexpr (!IS_ASYNC) {
            codec.fetch(tile_rows{own, index}, held);
        } else if (index < (unsigned)tiles()) {
            store_mask(index, to, steps);
            if (is_aligned())
                codec.copy(tile_rows{own, index}, to, steps);
            else
                load_unaligned(index, to, steps);
        }
    }

    // Without IS_ASYNC, this writes the tile.
    HK_DEVICE void finish(unsigned index, in_flight &held, const stage &to) {
        store_mask(index, to, {});
        if (is_aligned())
            codec.decode(source.cache(index), tile_rows{own, index}, held, to);
        else
            load_unaligned(index, to, {});
    }

  private:
    static_assert(2 * Codec::WIDTH <= ZERO_BYTES);

    // Finding a row is a long chain of instructions. So the eight threads that move the same rows
    // each find a different one, which serves so many tiles.
    static constexpr int PASSES = filler::PASSES, BATCH = SLAB_PIECES / PASSES;
    static HK_DEVICE unsigned own_tile() { return (unsigned)filler::piece() / PASSES; }
    static HK_DEVICE unsigned own_key() { return filler::row((unsigned)filler::piece() % PASSES); }

    // This thread's rows of one tile, from the neighbours that found them.
    struct tile_rows {
        const key_location &own;
        unsigned index;

        HK_DEVICE int finder(int pass) const { return (int)(index % BATCH) * PASSES + pass; }
        HK_DEVICE const char *bytes(int pass) const {
            return wave_shuffle<SLAB_PIECES>(own.row, finder(pass));
        }
        HK_DEVICE const char *scales(int pass) const {
            return wave_shuffle<SLAB_PIECES>(own.scales, finder(pass));
        }
        HK_DEVICE bool has_own_key() const { return own_tile() == index % BATCH; }
        HK_DEVICE unsigned own_key() const { return key_gather::own_key(); }
        HK_DEVICE bool has_found_key(int pass) const {
            return own.mask && filler::piece() == finder(pass);
        }
    };

    using reader = key_reader<KEYS>;
    const hk_cache_view &format; // what all of the call's caches have in common
    reader source;
    typename reader::pending next = source.look_ahead(own_tile(), own_key());
    key_location own = {};
    const loader codec{format};
    const bool are_unlike;

    // Whether rows can be loaded in whole pieces. Two caches of unlike classes cannot.
    HK_DEVICE bool is_aligned() const {
        if constexpr (Codec::STORAGES & HK_STORED_UNLIKE)
            if (__builtin_expect(are_unlike, 0))
                return false;
        return !LOADS_NEED_ALIGNMENT || __builtin_expect(format.is_aligned, 1);
    }

    HK_DEVICE void store_mask(unsigned index, const stage &to, step_range steps) const {
        if (steps.has(0) && filler::slab(0) == 0 && own_tile() == index % BATCH)
            to.masks[own_key()] = own.mask;
    }

    HK_DEVICE void load_unaligned(unsigned index, const stage &to, step_range steps) {
        const hk_cache_view &cache = source.cache(index);
        NO_UNROLL
        for (int pass = 0; pass < PASSES; pass++) {
            const int32_t slot = source.find(index, filler::row(pass)).slot;
            codec.load_unaligned(cache, slot, slot < 0 ? zero_bytes() : row_at(cache, slot), pass,
                                 to, steps);
        }
    }
};

} // namespace hipkv

#endif
