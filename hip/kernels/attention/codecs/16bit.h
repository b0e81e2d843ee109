// bf16 and fp16 rows, which are operands as they are.
#ifndef HK_KERNELS_ATTENTION_CODECS_16BIT_H
#define HK_KERNELS_ATTENTION_CODECS_16BIT_H

#include "kernels/attention/tile.h"
#include "params/attention/kernels.h"

namespace hipkv {

template <hipkv_dtype DTYPE, int KEY_WIDTH>
struct codec_16bit {
    static constexpr uint32_t STORAGES = HK_STORED_16BIT;
    static constexpr int WIDTH = KEY_WIDTH;
    static constexpr hipkv_dtype OUT_DTYPE = DTYPE, MMA_DTYPE = DTYPE;
    static constexpr bool IS_COPY = true, HAS_FACTORS = false, HAS_MANTISSAS = false;
    template <int KEYS>
    using scales = no_scales;

    template <typename Filler>
    struct loader {
        static constexpr int STEP_BYTES = Filler::SLABS_AT_ONCE * SLAB_ROW_BYTES;

        struct in_flight {
            bytes16 pieces[Filler::PASSES][Filler::STEPS];
        };

        const unsigned last_offset = 2 * Filler::last_column();

        HK_DEVICE explicit loader(const hk_cache_view &) {}

        template <typename Rows>
        HK_DEVICE void fetch(const Rows &rows, in_flight &held, step_range steps) const {
            const int first = 2 * Filler::column(0);
            for_each<Filler::PASSES>([&](int pass) {
                const char *row = rows.bytes(pass);
                for_each<Filler::STEPS>([&](int step) {
                    if (steps.has(step))
                        held.pieces[pass][step] = load_global<bytes16>(
                            step == Filler::STEPS - 1 ? row + last_offset
                                                      : row + first + step * STEP_BYTES);
                });
            });
        }

        template <typename Rows, typename Stage>
        HK_DEVICE void decode(const hk_cache_view &, const Rows &, const in_flight &held,
                              const Stage &to, step_range steps) const {
            for_each<Filler::PASSES>([&](int pass) {
                Filler::for_each_step(steps, [&](int step) {
                    store(Filler::target(to.k, pass, step), held.pieces[pass][step]);
                });
            });
        }

        template <typename Rows, typename Stage>
        HK_DEVICE void copy(const Rows &rows, const Stage &to, step_range steps) const {
            const char *bytes[Filler::PASSES];
            for_each<Filler::PASSES>([&](int pass) { bytes[pass] = rows.bytes(pass); });
            for_each<Filler::PASSES>([&](int pass) {
                Filler::for_each_step(steps, [&](int step) {
                    copy_async(Filler::target(to.k, pass, step),
                               bytes[pass] + 2 * Filler::column(0) + step * STEP_BYTES,
                               bytes[pass]);
                });
            });
        }

        template <typename Stage>
        HK_DEVICE void load_unaligned(const hk_cache_view &, int32_t /* slot */, const char *row,
                                      int pass, const Stage &to, step_range steps) const {
            Filler::loop_over_steps(steps, [&](int step) {
                store(Filler::target(to.k, pass, step),
                      load_anywhere<bytes16>(row + 2 * Filler::column(step), false));
            });
        }
    };
};

} // namespace hipkv

#endif
