// Declaring a main loop's kernels to the planner.
#ifndef HK_KERNELS_ATTENTION_VARIANTS_DECLARE_H
#define HK_KERNELS_ATTENTION_VARIANTS_DECLARE_H

#include "device/entry.h"
#include "kernels/attention/result_tile.h"
#include "params/attention/kernels.h"

namespace hipkv {

template <typename Config>
constexpr hk_attention_features features_of() {
    using codec = typename Config::codec;
    return {Config::TARGETS, codec::STORAGES, codec::CONDITIONS, codec::OUT_DTYPE, codec::WIDTH};
}

template <typename Config>
constexpr hk_attention_cost cost_of() {
    return {Config::ROWS,
            Config::KEYS,
            Config::BLOCKS_PER_UNIT,
            Config::KEY_NS * Config::codec::VALUE_WIDTH / HK_MAX_VALUE_WIDTH,
            Config::START_NS,
            can_cluster(Config::TARGETS, Config::BLOCKS_PER_UNIT)};
}

} // namespace hipkv

// An entry of a variant's array, with its comma. `function` is in parentheses. The last argument is
// a type that has what the two functions above read, THREADS and shared_storage.
#define HK_ATTENTION_KERNEL(name, function, ...)                                                   \
    {HK_KERNEL(name, (__VA_ARGS__::THREADS), sizeof(__VA_ARGS__::shared_storage), function),       \
     hipkv::features_of<__VA_ARGS__>(), hipkv::cost_of<__VA_ARGS__>()},

#endif
