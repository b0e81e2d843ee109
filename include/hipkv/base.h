/* Linkage, version and the initialisers of size-prefixed structs. */
#ifndef HIPKV_BASE_H
#define HIPKV_BASE_H

#include <stddef.h>
#include <stdint.h>

#define HIPKV_VERSION_MAJOR 0
#define HIPKV_VERSION_MINOR 2
#define HIPKV_VERSION_PATCH 0

#ifdef __cplusplus
#define HIPKV_API extern "C" __attribute__((visibility("default")))
#else
#define HIPKV_API extern __attribute__((visibility("default")))
#endif

#if defined(__HIP__) || defined(__CUDACC__)
#define HIPKV_INLINE static inline __attribute__((host)) __attribute__((device))
#else
#define HIPKV_INLINE static inline
#endif

/* A struct that may grow starts with its size, and zero is the default of every other field.
 *
 *   hipkv_launch launch = HIPKV_INIT(hipkv_launch);                    C and C++
 *   hipkv_launch launch = HIPKV_MAKE(hipkv_launch, .stream = stream);  C
 */
#ifdef __cplusplus
extern "C++" template <typename Struct>
constexpr Struct hipkv_detail_init() {
    Struct value{};
    value.struct_size = sizeof(Struct);
    return value;
}
#define HIPKV_INIT(type) hipkv_detail_init<type>()
#else
#define HIPKV_INIT(type) ((type){.struct_size = sizeof(type)})
#define HIPKV_MAKE(type, ...) ((type){.struct_size = sizeof(type), __VA_ARGS__})
#endif

/* The version of the library that is loaded, as "major.minor.patch". */
HIPKV_API const char *hipkv_version(void);

#endif
