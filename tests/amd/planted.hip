// The waits are in assembly, since the compiler would put a missing one back.
#include "planted.h"

#include "device/entry.h"
#include "target/matrix.h"

#if defined(__gfx90a__)
#define LOAD_TO_LDS "global_load_dword %0, off lds"
#elif defined(__gfx942__) || defined(__gfx950__)
#define LOAD_TO_LDS "global_load_lds_dword %0, off"
#endif

namespace hipkv {

#ifdef LOAD_TO_LDS
#define EITHER_WAIT(before, wrong, right, after, ...)                                              \
    if (p.is_faulty)                                                                               \
        asm volatile(before "\n" wrong "\n" after : "=&v"(word) : __VA_ARGS__);                    \
    else                                                                                           \
        asm volatile(before "\n" right "\n" after : "=&v"(word) : __VA_ARGS__)

#define EXCHANGE(wrong)                                                                            \
    EITHER_WAIT("ds_write_b32 %1, %2", wrong, "s_waitcnt lgkmcnt(0)\n s_barrier",                  \
                "ds_read_b32 %0, %3\n s_waitcnt lgkmcnt(0)", "v"(4 * (thread ^ 64)),               \
                "v"(p.from[thread ^ 64]), "v"(4 * thread))

HK_DEVICE uint32_t load_directly(const planted_params &p, const uint32_t *lds) {
    const int thread = thread_index(), source = p.way == BY_ANOTHER_WAVE ? thread ^ 64 : thread;
    asm volatile("s_mov_b32 m0, %1\n s_nop 0\n" LOAD_TO_LDS
                 :
                 : "v"(p.from + source), "s"(wave_uniform(thread / 64 * 256))
                 : "memory");
    if (!p.is_faulty)
        asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
    if (p.way == BY_ANOTHER_WAVE)
        asm volatile("s_barrier\n s_waitcnt vmcnt(0)" ::: "memory");
    return lds[source];
}

HK_DEVICE uint32_t load_word(const planted_params &p) {
    const int thread = thread_index();
    const uint32_t *from = p.from + thread;
    uint32_t *lds = &shared_memory<uint32_t>(), word = 0;
    switch (p.way) {
    case BY_VECTOR_LOAD:
        EITHER_WAIT("global_load_dword v40, %1, off", "", "s_waitcnt vmcnt(0)", "v_mov_b32 %0, v40",
                    "v"(from) : "v40");
        return word;
    case BY_SECOND_LOAD:
        EITHER_WAIT("global_load_dword v41, %1, off\n global_load_dword v40, %1, off",
                    "s_waitcnt vmcnt(1)", "s_waitcnt vmcnt(0)", "v_mov_b32 %0, v40",
                    "v"(from) : "v40", "v41");
        return word;
    case BY_SCALAR_LOAD:
        EITHER_WAIT("s_load_dword s40, %1, 0\n s_load_dword s41, %1, 0", "s_waitcnt lgkmcnt(1)",
                    "s_waitcnt lgkmcnt(0)", "v_mov_b32 %0, s40", "s"(p.from) : "s40", "s41");
        return word;
    case BY_LDS:
        EITHER_WAIT("ds_write_b32 %1, %2\n ds_read_b32 v40, %1", "", "s_waitcnt lgkmcnt(0)",
                    "v_mov_b32 %0, v40", "v"(4 * thread), "v"(*from) : "v40");
        return word;
    case BY_EXCHANGE: EXCHANGE("s_barrier"); return word;
    case WITHOUT_BARRIER: EXCHANGE("s_waitcnt lgkmcnt(0)"); return word;
    case BY_DIRECT_LOAD:
    case BY_ANOTHER_WAVE: return load_directly(p, lds);
    case FROM_NEXT_WORD: return from[p.is_faulty];
    case THROUGH_NEXT_WORD:
        lds[thread + p.is_faulty] = *from;
        block_barrier();
        return lds[thread];
    case WITH_INSTRUCTION:
        EITHER_WAIT("", "v_cubeid_f32 %0, %1, %1, %1", "v_mov_b32 %0, %1", "", "v"(*from));
        return word;
    case WITH_MODIFIER:
        EITHER_WAIT("", "v_mul_f32_e64 %0, %1, %1 mul:2", "v_mov_b32 %0, %1", "", "v"(*from));
        return word;
    case FROM_NEW_REGISTER: asm volatile("v_mov_b32 %0, v50" : "=v"(word) : : "v50"); return word;
    default: return lds[thread];
    }
}
#else
HK_DEVICE uint32_t load_word(const planted_params &) {
    return 0;
}
#endif

__global__ void HK_LAUNCH_BOUNDS(PLANTED_THREADS, 1)
    planted_copy(HK_KERNEL_ARGUMENT planted_params p, int64_t) {
    p.to[thread_index()] = load_word(p);
}

__global__ void HK_LAUNCH_BOUNDS(64, 1)
    planted_product(HK_KERNEL_ARGUMENT planted_params p, int64_t) {
    const bool is_wrong = p.is_faulty && lane_index() == 37;
    const auto rows_from = [&](int first) {
        return [=](int row, int chunk) {
            return p.from + (first + row) * PLANTED_DEPTH / 2 + 4 * chunk;
        };
    };
    matrix::left left = matrix::load_left(rows_from(0));
    for (uint32_t &word : left.at)
        word = wave_shuffle_bits(word, lane_index() ^ is_wrong);
    matrix::accumulator sums = {};
    matrix::multiply_add<HIPKV_BF16>(sums, left, matrix::load_right(rows_from(PLANTED_SIDE)));
    for_each<matrix::ACCUMULATORS>([&](int i) {
        p.to[matrix::row_of(i) * PLANTED_SIDE + matrix::column_of(i)] =
            bits_as<uint32_t>(sums.at[i]);
    });
}

__global__ void HK_LAUNCH_BOUNDS(PLANTED_THREADS, 1)
    planted_divide(HK_KERNEL_ARGUMENT planted_params p, int64_t first_block) {
    const int64_t i = begin_block(p, first_block) * PLANTED_THREADS + thread_index();
    p.to[i] = bits_as<uint32_t>(bits_as<float>(p.from[2 * i]) / bits_as<float>(p.from[2 * i + 1]));
}

} // namespace hipkv

hk_kernel planted_copy_kernel =
    HK_KERNEL("planted_copy", PLANTED_THREADS, PLANTED_LDS_BYTES, hipkv::planted_copy);
hk_kernel planted_product_kernel = HK_KERNEL("planted_product", 64, 0, hipkv::planted_product);
hk_kernel planted_divide_kernel =
    HK_KERNEL("planted_divide", PLANTED_THREADS, 0, hipkv::planted_divide);
