// fp8 rows with any scales.
//
// Rounding code * scale to 16 bits would move the scores, and a peaked softmax magnifies that. So
// the tile holds fp16 numbers that are exact, and the rest is applied to S and P:
//
//   element = tile's number * its row's factor * its group's mantissa
//
// The factor brings the row's largest element to the top of fp16's range, so no row overflows, and
// elements down to 2^-29 of that keep every bit. A mantissa lies in (1/2, 1]. Only rows with a
// scale for each group of 128 columns need any. They have a codec of their own if they are 512
// wide, which spares the other caches of that width the mantissas.
#ifndef HK_KERNELS_ATTENTION_CODECS_FP8_SCALED_H
#define HK_KERNELS_ATTENTION_CODECS_FP8_SCALED_H

#include "kernels/attention/bf16_as_fp16.h"
#include "kernels/attention/codecs/fp8_loader.h"

namespace hipkv {

constexpr int GROUP_WIDTH = 128, GROUP_SLABS = GROUP_WIDTH / SLAB_WIDTH;
constexpr int SCALE_GROUPS = HK_MAX_VALUE_WIDTH / GROUP_WIDTH;

template <int KEYS, bool HAS_MANTISSAS>
struct alignas(16) tile_scales {
    // Each of a row's eight lanes fills one line. The padding puts them in different banks.
    float lines[SLAB_PIECES][KEYS + 4];
    uint16_t mantissas[HAS_MANTISSAS ? SCALE_GROUPS : 1][KEYS]; // fp16, for the weights

    // A key's weight includes its factor, so its score gains the logarithm, and the softmax's
    // denominator takes the factor out again.
    enum { FACTOR_LINE = 1, LOG2_LINE = 3, RECIPROCAL_LINE = 5 };
    HK_DEVICE const float *factors() const { return lines[FACTOR_LINE]; }
    HK_DEVICE const float *log2_factors() const { return lines[LOG2_LINE]; }
    HK_DEVICE const float *reciprocals() const { return lines[RECIPROCAL_LINE]; }
    // A mantissa over the next one. Multiplying a running score by it after each group gives every
    // group its own, as in Horner's rule, with one accumulator.
    HK_DEVICE const float *ratios(int group) const { return lines[GROUP_SLABS * group]; }
};

template <int WIDTH, bool HAS_GROUPS = (WIDTH > HK_MAX_VALUE_WIDTH)>
struct codec_fp8_scaled : codec_defaults<WIDTH> {
    static constexpr hipkv_dtype MMA_DTYPE = HIPKV_FP16;
    static constexpr bool HAS_FACTORS = true, HAS_MANTISSAS = HAS_GROUPS;
    static constexpr uint32_t STORAGES =
        (HAS_GROUPS && WIDTH == HK_MAX_VALUE_WIDTH ? 0
                                                   : HK_STORED_FP8 | HK_STORED_FP8_E8M0_PER_64) |
        (HAS_GROUPS ? HK_STORED_FP8_FP32_PER_128 : 0);
    template <int KEYS>
    using scales = tile_scales<KEYS, HAS_MANTISSAS>;
    template <typename Filler>
    using loader = fp8_loader<Filler, codec_fp8_scaled>;

    // A row's eight lanes call this, for ROWS rows at once so that their chains of instructions
    // overlap. Each has one slab's scale, and one piece of the row's tail. It gets a word for each
    // row. The low half is what its slab's fp8_as_fp16 must be multiplied by, in fp16, and the high
    // half is the exponent that a bf16 tail must be divided by.
    template <typename Filler, int ROWS, typename Scales>
    static HK_DEVICE packet<uint32_t, ROWS>
    multipliers(const hk_cache_view &cache, const uint32_t *scale_words, const tail_piece *tails,
                Scales &to, int pass) {
        const int slab = Filler::piece();
        // Narrow rows have one scale, which the lanes past their end need too.
        const bool has_16bit_tail = cache.code_width < WIDTH,
                   has_codes = WIDTH < HK_MAX_VALUE_WIDTH || slab * SLAB_WIDTH < cache.code_width;
        const bool has_groups = cache.scale_type == HK_SCALE_FP32;
        const int code_room = cache.code_dtype == HIPKV_FP8_E5M2 ? 0 : 7;

        float scales[ROWS], powers[ROWS], mantissas[ROWS];
        int exponents[ROWS];
        for_each<ROWS>([&](int i) {
            scales[i] = either(has_codes, decode_scale(cache, scale_words[i], slab), 0.0F);
            scales[i] = either(cache.scale_type == HK_SCALE_NONE, 1.0F, scales[i]);
            powers[i] = next_power_of_two(scales[i]);
            const auto bits = bits_as<uint32_t>(scales[i]), power = bits_as<uint32_t>(powers[i]);
            mantissas[i] = bits_as<float>(bits - power + bits_as<uint32_t>(1.0F));
            exponents[i] = greater(biased_exponent(powers[i]) - code_room, LEAST_EXPONENT);
        });
        if (has_16bit_tail)
            for_each<ROWS>([&](int i) {
                exponents[i] = greater(exponents[i], exponent_for_fp16(bits_as<bytes16>(tails[i])));
            });
        for_each<ROWS>([&](int i) {
            exponents[i] = lesser(wave_greatest<SLAB_PIECES>(exponents[i]), MOST_EXPONENT);
        });

        packet<uint32_t, ROWS> words;
        for_each<ROWS>([&](int i) {
            const power_of_two row_power = {exponents[i]};
            const int row = Filler::row(pass + i);
            const float factor = row_power.value() * either(has_groups, 1.0F, mantissas[i]);
            float own = 1, next = 1;
            if constexpr (HAS_MANTISSAS) {
                own = either(has_groups, mantissas[i], 1.0F);
                next = wave_shuffle<SLAB_PIECES>(own, (slab + GROUP_SLABS) % SLAB_PIECES);
                next = either(slab + GROUP_SLABS < SLAB_PIECES, next, 1.0F);
                if (slab % GROUP_SLABS == 0)
                    to.mantissas[slab / GROUP_SLABS][row] = (uint16_t)pack_fp16_quickly(own, 0);
            }
            const bool is_reciprocal = slab == Scales::RECIPROCAL_LINE;
            const float quotient = either(is_reciprocal, 1.0F, own) *
                                   fast_reciprocal(either(is_reciprocal, factor, next));
            to.lines[slab][row] =
                either(slab == Scales::FACTOR_LINE, factor,
                       either(slab == Scales::LOG2_LINE, fast_log2(factor), quotient));
            // A scale that is not finite gives NaN.
            const float multiplier =
                fused_multiply_add(powers[i] * row_power.reciprocal(),
                                   fp8_as_fp16_divisor(cache.code_dtype), scales[i] * 0);
            words.at[i] = pack_fp16_quickly(multiplier, 0) | (uint32_t)exponents[i] << 16;
        });
        return words;
    }

    static HK_DEVICE bytes16 decode(hipkv_dtype fp8_dtype, const bytes8 &codes,
                                    uint32_t multiplier) {
        auto pairs = bits_as<bytes16>(packet<bytes8, 2>{
            {fp8_as_fp16(fp8_dtype, codes.at[0]), fp8_as_fp16(fp8_dtype, codes.at[1])}});
        for_each<4>([&](int i) {
            pairs.at[i] = multiply_fp16_pairs(pairs.at[i], pick_bytes<0, 1, 0, 1>(multiplier, 0));
        });
        return pairs;
    }

    static HK_DEVICE bytes16 decode_tail(const tail_piece &tail, uint32_t multiplier) {
        return bf16_as_fp16(bits_as<bytes16>(tail), {(int)(multiplier >> 16)});
    }

    // A row of zeros adds nothing to the output, whatever its scale says. With the least factor its
    // weight no longer sets the range of the others, which fp16 would then lose. The row's eight
    // lanes call this after multipliers.
    template <typename Scales>
    static HK_DEVICE void discount_zero_row(const hk_cache_view &cache, const char *bytes,
                                            Scales &to, int row) {
        const int lane = (int)((unsigned)thread_index() % SLAB_PIECES);
        constexpr int VALUE_WIDTH = codec_fp8_scaled::VALUE_WIDTH;
        const int value_bytes = VALUE_WIDTH + greater(VALUE_WIDTH - cache.code_width, 0);
        bool has_values = false;
        NO_UNROLL
        for (int offset = 8 * lane; offset < value_bytes; offset += 8 * SLAB_PIECES)
            has_values |= !are_zeros(load_anywhere<bytes8>(bytes + offset, cache.is_aligned));
        if (wave_greatest<SLAB_PIECES>((int)has_values))
            return;
        if (lane == Scales::LOG2_LINE)
            to.lines[lane][row] = LEAST_EXPONENT - 127;
        if (lane == Scales::RECIPROCAL_LINE)
            to.lines[lane][row] = power_of_two{LEAST_EXPONENT}.reciprocal();
    }
};

} // namespace hipkv

#endif
