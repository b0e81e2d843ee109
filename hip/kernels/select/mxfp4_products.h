// Products of MXFP4 keys and heads, in the shapes of those in products.h.
#ifndef HK_KERNELS_SELECT_MXFP4_PRODUCTS_H
#define HK_KERNELS_SELECT_MXFP4_PRODUCTS_H

#include "device/formats/mxfp4.h"
#include "kernels/select/products.h"
#include "target/fp4.h"

namespace hipkv {

// A lane's groups fill the first half of its share. Each chunk of the second starts with a scale.
constexpr int SHARE_GROUPS = SHARE_CHUNKS / 2;

template <typename ScaleAt>
HK_DEVICE void load_share_scales(row_share &share, ScaleAt scale_at) {
    for_each<SHARE_GROUPS>([&](int i) {
        const int group = i * matrix::SHARES + matrix::operand_part() % matrix::SHARES;
        share.at[SHARE_GROUPS + i] = {{load<uint8_t>(scale_at(group))}};
    });
}

template <typename ScaleAt>
HK_DEVICE uint32_t load_row_scales(ScaleAt scale_at) {
    uint32_t scales = 0;
    for_each<HK_MXFP4_GROUPS>(
        [&](int group) { scales |= (uint32_t)load<uint8_t>(scale_at(group)) << 8 * group; });
    return scales;
}

HK_DEVICE magnitude_tables scale_magnitudes(float scale) {
    const auto pair = [=](float first, float second) {
        return pick_bytes<2, 6, 3, 7>(bits_as<uint32_t>(first * scale),
                                      bits_as<uint32_t>(second * scale));
    };
    const uint32_t pairs[] = {pair(0, 0.5F), pair(1, 1.5F), pair(2, 3), pair(4, 6)};
    magnitude_tables tables;
    for_each<2>([&](int i) {
        tables.low.at[i] = pick_bytes<0, 1, 4, 5>(pairs[2 * i], pairs[2 * i + 1]);
        tables.high.at[i] = pick_bytes<2, 3, 6, 7>(pairs[2 * i], pairs[2 * i + 1]);
    });
    return tables;
}

using decoded_groups = packet<packet<bytes16, 4>, SHARE_GROUPS>;

HK_DEVICE uint32_t scale_byte_of(const row_share &share, int group) {
    return share.at[SHARE_GROUPS + group].at[0];
}

HK_DEVICE decoded_groups decode_by_tables(const row_share &share) {
    decoded_groups values;
    for_each<SHARE_GROUPS>([&](int i) {
        const magnitude_tables tables = scale_magnitudes(decode_e8m0(scale_byte_of(share, i), 0));
        for_each<4>(
            [&](int word) { values.at[i].at[word] = decode_e2m1(tables, share.at[i].at[word]); });
    });
    return values;
}

// On NVIDIA the tables would keep the integer pipe full. A code's bits, put in their places in a
// bf16, are 2^-126 of its value. One factor makes up for that and for a scale of up to 2.
HK_DEVICE decoded_groups decode_by_products(const row_share &share) {
    constexpr uint32_t BOTH_EXPONENTS = 0x00800080, BYTE_OF_2 = 128;
    decoded_groups values;
    for_each<SHARE_GROUPS>([&](int i) {
        const uint32_t scale = scale_byte_of(share, i);
        const uint32_t factors = (lesser(scale, BYTE_OF_2) + 126) * BOTH_EXPONENTS;
        for_each<4, 4>([&](int word, int pair) {
            const int shift = pair % 2 * 4;
            const uint32_t codes = share.at[i].at[word] >> pair / 2 * 8 & 0x000F000F << shift;
            values.at[i].at[word].at[pair] =
                multiply_bf16_pairs(codes * (0x1040 >> shift) & 0x81C081C0, factors);
        });
        if (__builtin_expect(scale > BYTE_OF_2, 0)) {
            const uint32_t rest = scale == 0xFF ? UINT32_MAX : (scale - 1) * BOTH_EXPONENTS;
            for_each<4, 4>([&](int word, int pair) {
                uint32_t &two = values.at[i].at[word].at[pair];
                two = multiply_bf16_pairs(two, rest);
            });
        }
    });
    return values;
}

template <typename Bf16Products>
struct decoding_products : Bf16Products {
    using row = typename Bf16Products::row;
    static constexpr bool IS_MXFP4 = true;

    static HK_DEVICE row prepare(hipkv_dtype /* always bytes */, const row_share &share) {
        if constexpr (TARGET & HK_NVIDIA)
            return bits_as<row>(decode_by_products(share));
        else
            return bits_as<row>(decode_by_tables(share));
    }
};

struct decoded_mxfp4_products : decoding_products<wave_products<false, HIPKV_BF16>> {
    static constexpr bool IS_AVAILABLE = TARGET != 0 && !matrix::HAS_MXFP4 && !HK_HAS(HK_WGMMA);
};

// Hopper multiplies fp8 twice as fast as bf16. So each code becomes an e5m2 number, into which its
// scale is folded as a fraction of the row's greatest. That number is exact down to a fraction of
// 2^-26. A key or a head beyond that is a misfit: it gets a factor of NaN, and a second pass mends
// those scores.
struct hopper_mxfp4_products : wgmma_products<HIPKV_FP8_E5M2> {
    static constexpr bool IS_MXFP4 = true, FOLDS_SCALES = true, NEEDS_ALIGNED_KEYS = false;
    static constexpr uint32_t MOST_BINADES = 26;

    struct mending : decoding_products<wgmma_products<HIPKV_BF16>> {
        static constexpr bool MENDS = true;
    };

    struct folded_scales {
        float factor;
        uint32_t binades; // by which each group's scale is less, a byte for each
    };

    // Of a row's four scales.
    static HK_DEVICE folded_scales fold_scales(uint32_t scales) {
        constexpr uint32_t EACH_BYTE = 0x01010101;
        uint32_t greatest = 0;
        for_each<HK_MXFP4_GROUPS>(
            [&](int group) { greatest = greater(greatest, scales >> 8 * group & 0xFF); });
        const uint32_t binades = greatest * EACH_BYTE - scales;
        const uint32_t misfits =
            ((binades + (0x7F - MOST_BINADES) * EACH_BYTE) | binades) & 0x80808080;
        return {decode_e8m0(either(misfits, 0xFFU, greatest), 0), binades};
    }

    static HK_DEVICE void set_binades(row_share &share, uint32_t binades) {
        // On NVIDIA a lane has one group.
        share.at[SHARE_GROUPS].at[0] = binades >> 8 * matrix::operand_part() & 0xFF;
    }

    // The numbers of keys and heads are each 2^13 too large. Outside these bounds, the sum over
    // heads could overflow or underflow before the key's factor joins it.
    static HK_DEVICE float fold_weight(float weight, float factor) {
        const float folded = weight * factor * 0x1p-26F, size = __builtin_fabsf(folded);
        return either(weight == 0 || (size > 0x1p-96F && size < 0x1p80F), folded,
                      __builtin_nanf(""));
    }

    static HK_DEVICE row prepare(hipkv_dtype /* always bytes */, const row_share &share) {
        packet<packet<bytes8, 4>, SHARE_GROUPS> codes;
        for_each<SHARE_GROUPS>([&](int i) {
            const uint32_t binades = scale_byte_of(share, i);
            const bytes8 table = {
                {0x72706C00 - binades * 0x04040400, 0x7A787674 - binades * 0x04040404}};
            for_each<4, 2>([&](int word, int half) {
                const uint32_t given = share.at[i].at[word];
                codes.at[i].at[word].at[half] =
                    look_up_magnitudes(table, given, half) | (sign_bytes(given, half) & 0x80808080);
            });
        });
        return bits_as<row>(codes);
    }
};

// A share's two operands are its codes and its scale.
struct native_mxfp4_products : wave_products<true> {
    static constexpr bool IS_AVAILABLE = matrix::HAS_MXFP4, IS_MXFP4 = true;
    static constexpr bool NEEDS_ALIGNED_KEYS = false;

    template <typename Sums, typename Keys, typename Tile>
    static HK_DEVICE void multiply(Sums &total, const Keys &own, const Tile *panel) {
        total = {};
        for_each<UNIT_TILES, LANE_KEYS>([&](int index, int key) {
            const Tile &heads = panel[index];
            matrix::multiply_add_mxfp4(total.at[index].at[key], heads.at[0].at[lane_index()],
                                       heads.at[1].at[lane_index()].at[0], own.at[0].at[key],
                                       own.at[1].at[key].at[0]);
        });
    }
};

} // namespace hipkv

#endif
