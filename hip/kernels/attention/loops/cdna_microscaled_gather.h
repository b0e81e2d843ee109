// The gather of cdna_gather.h, for DeepSeek-V4.1's rows. Tiles may differ in their codes, but the
// loops cannot branch among their products. So `prepare` turns each tile's codes into the chip's
// own fp8 and its scales into fp32, and one loop serves them all. gfx950 converts so quickly that
// there it decodes the whole tile.
#ifndef HK_KERNELS_ATTENTION_LOOPS_CDNA_MICROSCALED_GATHER_H
#define HK_KERNELS_ATTENTION_LOOPS_CDNA_MICROSCALED_GATHER_H

#include "kernels/attention/loops/cdna_gather.h"

namespace hipkv {

template <int KEY_LANES, int TILE_KEYS, typename Codec, int FIRST_WAVE>
struct cdna_microscaled_gather : cdna_gather<KEY_LANES, TILE_KEYS, Codec, FIRST_WAVE> {
    using base = typename cdna_microscaled_gather::cdna_gather;
    using base::base, base::key, base::part, base::SLABS, base::PIECES;

    struct key_facts {
        uint32_t mask;
        hipkv_dtype code_dtype;
        packet<uint32_t, SLABS> scales; // the row's as stored, and then the lane's in each slab
    };

    template <typename Body>
    HK_DEVICE void with_code_dtype(Body body) const {
        body(constant<NATIVE_FP8>{});
    }

    HK_DEVICE void find_next() {
        base::go_to_next_tile();
        found = base::template find<true>(key());
        found_dtype = base::cache_of_tile().code_dtype;
    }

    // fp8 rows have only the first half of these scales.
    HK_DEVICE key_facts fetch_facts() const {
        const bytes16 halves[2] = {load_global<bytes16>(found.scales),
                                   load_global<bytes16>(found.scales + 16 * is_e2m1(found_dtype))};
        return {found.mask, found_dtype, bits_as<packet<uint32_t, SLABS>>(halves)};
    }

    // e2m1 fills only the first half of a load. The second may reach the scales after the codes.
    HK_DEVICE void fetch(int slab) {
        const unsigned halves = is_e2m1(found_dtype);
        const char *first = found.row + (part() * PIECES * PIECE_WIDTH >> halves);
        codes[slab] = load_global<typename base::slab_codes>(first + (slab * SLAB_WIDTH >> halves));
    }

    HK_DEVICE key_facts prepare(const key_facts &facts) {
        key_facts prepared = facts;
        const unsigned place = PIECES * part(); // of the lane's first piece in each slab
        if (is_e2m1(facts.code_dtype)) {
            for_each<SLABS>([&](int slab) {
                const float scale = decode_e4m3_scale(facts.scales.at[slab] >> place / 2 * 8);
                prepared.scales.at[slab] = bits_as<uint32_t>(scale);
                const bytes8 words = codes[slab].at[0];
                for_each<PIECES>([&](int i) {
                    if constexpr (DECODES_AT_ONCE)
                        decoded[slab].at[i] = e2m1_as_bf16(words.at[i], scale);
                    else
                        codes[slab].at[i] = widen_e2m1(words.at[i]);
                });
            });
        } else {
            const bool is_mended =
                NATIVE_FP8 == HIPKV_FP8_E4M3_FNUZ && facts.code_dtype != NATIVE_FP8;
            for_each<SLABS>([&](int slab) {
                const float scale =
                    decode_e8m0(facts.scales.at[slab / 2] >> place / 4 * 8, 2 * slab);
                prepared.scales.at[slab] = bits_as<uint32_t>(scale * (is_mended ? 2.0F : 1.0F));
                if constexpr (DECODES_AT_ONCE)
                    for_each<PIECES>([&](int i) {
                        decoded[slab].at[i] = fp8_as_bf16(NATIVE_FP8, codes[slab].at[i], scale);
                    });
            });
            if (is_mended)
                mend_ocp_codes();
        }
        return prepared;
    }

    HK_DEVICE bytes16 decode(hipkv_dtype /* the chip's */, const key_facts &facts, int slab,
                             int which) const {
        if constexpr (DECODES_AT_ONCE)
            return decoded[slab].at[which];
        return fp8_as_bf16(NATIVE_FP8, codes[slab].at[which],
                           bits_as<float>(facts.scales.at[slab]));
    }

    template <typename Scales>
    HK_DEVICE void publish(const key_facts &facts, int first_key, run_mask *masks,
                           Scales &scales) const {
        base::publish({facts.mask, {}}, first_key, masks, scales);
    }

  private:
    static constexpr bool DECODES_AT_ONCE = HK_HAS(HK_WIDENS_FP8);
    using base::codes, base::found;
    typename base::pieces decoded[SLABS];
    hipkv_dtype found_dtype = HIPKV_DTYPE_NONE;

    static HK_DEVICE bool is_e2m1(hipkv_dtype code_dtype) { return code_dtype == HIPKV_UINT8; }

    // A NaN moves to the lane's first code.
    HK_DEVICE void mend_ocp_codes() {
        uint32_t nans = 0;
        for_each<SLABS, PIECES>([&](int slab, int i) {
            for (uint32_t &word : codes[slab].at[i].at)
                word = ocp_as_halved_fnuz(word, nans);
        });
        uint32_t &first = codes[0].at[0].at[0];
        first = either<uint32_t>(nans & 0x80808080, 0x80, first);
    }
};

// The gather that a loop needs for its codec.
template <int KEY_LANES, int TILE_KEYS, typename Codec, int FIRST_WAVE = 0,
          bool IS_MICROSCALED = Codec::IS_MICROSCALED>
struct cdna_gather_for {
    using type = cdna_gather<KEY_LANES, TILE_KEYS, Codec, FIRST_WAVE>;
};

template <int KEY_LANES, int TILE_KEYS, typename Codec, int FIRST_WAVE>
struct cdna_gather_for<KEY_LANES, TILE_KEYS, Codec, FIRST_WAVE, true> {
    using type = cdna_microscaled_gather<KEY_LANES, TILE_KEYS, Codec, FIRST_WAVE>;
};

} // namespace hipkv

#endif
