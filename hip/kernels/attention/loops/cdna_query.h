// The usual query goes from memory straight into the operands of a CDNA loop, with all of its loads
// in flight at once. Any other passes through shared memory: see prologue.h.
#ifndef HK_KERNELS_ATTENTION_LOOPS_CDNA_QUERY_H
#define HK_KERNELS_ATTENTION_LOOPS_CDNA_QUERY_H

#include "kernels/attention/prologue.h"

namespace hipkv {

template <int WIDTH, int ELEMENT_BYTES>
struct packed_query {
    static HK_DEVICE bool is_given(const hk_attention_params &params, hipkv_dtype dtype) {
        return params.q.dtype == dtype && params.q.is_packed &&
               (params.q_width == WIDTH || params.q_rope.is_packed);
    }

    // Heads past the last are zeros.
    HK_DEVICE packed_query(const hk_attention_params &params, const kv_split &split, int tile_row) {
        const query_row row = query_row_of(params, split, tile_row);
        const bool is_there = row.head < params.heads;
        first = is_there ? element_at(params.q, row.token, row.head) : zero_bytes();
        last = is_there && params.q_width < WIDTH ? element_at(params.q_rope, row.token, row.head)
                                                  : first + LAST_SLAB * SLAB_BYTES;
    }

    // The chunk-th 16 bytes of a slab of 64 elements. A separate RoPE part is the last slab.
    HK_DEVICE bytes16 load(int slab, int chunk) const {
        return load_global<bytes16>((slab < LAST_SLAB ? first + slab * SLAB_BYTES : last) +
                                    16 * chunk);
    }

  private:
    static constexpr int LAST_SLAB = WIDTH / SLAB_WIDTH - 1,
                         SLAB_BYTES = SLAB_WIDTH * ELEMENT_BYTES;
    const char *first, *last;
};

} // namespace hipkv

#endif
