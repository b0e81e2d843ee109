// The gather of the CDNA loops that multiply in 16 bits. It loads and decodes slab by slab, so that
// a loop can spread that work among its products.
//
// KEY_LANES lanes have a key. Four lie as those of a left operand do, and eight are neighbours,
// which move whole cache lines.
#ifndef HK_KERNELS_ATTENTION_LOOPS_CDNA_GATHER_H
#define HK_KERNELS_ATTENTION_LOOPS_CDNA_GATHER_H

#include "kernels/attention/codecs/codec.h"
#include "kernels/attention/loops/cdna_finder.h"

namespace hipkv {

template <int KEY_LANES, int TILE_KEYS, typename Codec, int FIRST_WAVE = 0>
struct cdna_gather : cdna_finder<TILE_KEYS, false, FIRST_WAVE> {
    using finder = cdna_finder<TILE_KEYS, false, FIRST_WAVE>;
    static constexpr int SLABS = Codec::WIDTH / SLAB_WIDTH,
                         CODE_SLABS = Codec::CODE_WIDTH / SLAB_WIDTH;
    static constexpr int PIECES = SLAB_PIECES / KEY_LANES; // of a slab
    static constexpr bool HAS_POWERS = Codec::STORAGES == HK_STORED_FP8_E8M0_PER_64;
    using pieces = packet<bytes16, PIECES>;

    // What a lane has of its key beside the slabs.
    struct key_facts {
        uint32_t mask;
        uint32_t scale_words[2]; // one group's scale, or all of the powers of two
    };

    HK_DEVICE cdna_gather(const hk_attention_params &params, const kv_split &split)
        : finder(params, split), format(params.lists[0].cache) {}

    static HK_DEVICE unsigned key() {
        return KEY_LANES == 4 ? lane() % 16 : lane() / 8;
    } // of the wave's
    static HK_DEVICE unsigned part() { return KEY_LANES == 4 ? lane() / 16 : lane() % 8; }
    static HK_DEVICE unsigned scale_group() { return part() * 4 / KEY_LANES; }

    // Where a lane's pieces lie in their slab. Its codes take one load.
    static HK_DEVICE int place_of(int slab, int which) {
        return slab < CODE_SLABS ? PIECES * part() + which : KEY_LANES * which + part();
    }

    // Calls body(dtype), with the codes' encoding as a constant.
    template <typename Body>
    HK_DEVICE void with_code_dtype(Body body) const {
        if (CODE_SLABS > 0 && format.code_dtype == HIPKV_FP8_E4M3_FNUZ)
            body(constant<HIPKV_FP8_E4M3_FNUZ>{});
        else
            body(constant<HIPKV_FP8_E4M3>{});
    }

    // The two below then load from that tile.
    HK_DEVICE void find_next() {
        finder::go_to_next_tile();
        found = finder::template find<HAS_POWERS>(key());
    }

    HK_DEVICE key_facts fetch_facts() const {
        key_facts facts = {found.mask, {}};
        if constexpr (Codec::HAS_GROUP_SCALES)
            facts.scale_words[0] =
                load_global<uint32_t>(found.row + Codec::CODE_WIDTH + 4 * scale_group());
        if constexpr (HAS_POWERS)
            for_each<2>(
                [&](int i) { facts.scale_words[i] = load_global<uint32_t>(found.scales + 4 * i); });
        return facts;
    }

    HK_DEVICE void fetch(int slab) {
        if (slab < CODE_SLABS) {
            codes[slab] = load_global<slab_codes>(found.row + part() * sizeof(slab_codes) +
                                                  slab * SLAB_WIDTH);
            return;
        }
        const char *first = found.row + 16 * part() + (CODE_SLABS ? format.offset_16bit : 0);
        for_each<PIECES>([&](int i) {
            numbers[slab - CODE_SLABS].at[i] = load_global<bytes16>(
                first + (slab - CODE_SLABS) * SLAB_ROW_BYTES + 16 * KEY_LANES * i);
        });
    }

    // Call this once for each tile, after its fetches and before it is decoded.
    // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): every caller copies it at once
    HK_DEVICE const key_facts &prepare(const key_facts &facts) const { return facts; }

    HK_DEVICE bytes16 decode(hipkv_dtype code_dtype, const key_facts &facts, int slab,
                             int which) const {
        if constexpr (CODE_SLABS > 0)
            if (slab < CODE_SLABS)
                return Codec::decode(
                    code_dtype, codes[slab].at[which],
                    bits_as<uint32_t>(decode_e8m0(facts.scale_words[slab / 4 % 2], slab)));
        return numbers[slab - CODE_SLABS].at[which];
    }

    // For the lanes that will have the key's score.
    template <typename Scales>
    HK_DEVICE void publish(const key_facts &facts, int first_key, run_mask *masks,
                           Scales &scales) const {
        masks[first_key + key()] = (run_mask)facts.mask;
        if constexpr (Codec::HAS_GROUP_SCALES)
            scales.set(scale_group(), first_key + key(),
                       Codec::scale_of(format, bits_as<float>(facts.scale_words[0])));
    }

  protected:
    using slab_codes = packet<bytes8, PIECES>;

    static HK_DEVICE unsigned lane() { return lane_index(); }

    const hk_cache_view &format; // what all of the call's caches have in common
    typename finder::found_key found = {};
    slab_codes codes[greater(CODE_SLABS, 1)];
    pieces numbers[greater(SLABS - CODE_SLABS, 1)];
};

} // namespace hipkv

#endif
