/* The public headers as data. read_headers.py writes the tables at build time. */
#ifndef HK_PYTHON_LAYOUTS_H
#define HK_PYTHON_LAYOUTS_H

#include <hipkv/hipkv.h>

#include <string_view>
#include <vector>

namespace hk {

enum class field_kind {
    int32,
    uint32,
    int64,
    float32,
    float64,
    text,
    choice, /* a constant, by its name in lower case without the prefix */
    tensor,
    tensor_list,
    int32_pointer,
    float32_pointer,
    data_pointer,
    data_list,
    inline_struct,
    struct_pointer
};

struct constant {
    std::string_view name;
    int32_t value;
};

struct layout;

struct field {
    std::string_view name;
    size_t offset;
    field_kind kind;
    const layout *nested;
    const std::vector<constant> *choices;
};

struct layout {
    const char *name;
    size_t size;
    bool starts_with_size;
    std::vector<field> fields;
};

struct operation {
    std::string_view name;
    const layout *args;
    hipkv_status (*run)(const void *args, const hipkv_launch *launch);
};

template <typename Args, hipkv_status (*function)(const Args *, const hipkv_launch *)>
hipkv_status untyped(const void *args, const hipkv_launch *launch) {
    return function(static_cast<const Args *>(args), launch);
}

extern const std::vector<operation> operations;
extern const std::vector<constant> constants; /* without HIPKV_ */

} // namespace hk

#endif
