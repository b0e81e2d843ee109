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

struct hopper_mxfp4_products : decoding_products<wgmma_products<HIPKV_BF16>> {};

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
