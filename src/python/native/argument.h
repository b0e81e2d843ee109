/* The name of what is being converted, and how a conversion fails. */
#ifndef HK_PYTHON_ARGUMENT_H
#define HK_PYTHON_ARGUMENT_H

#include <hipkv/status.h>
#include <nanobind/nanobind.h>

#include <string>
#include <string_view>

namespace nb = nanobind;

namespace hk {

/* Becomes the exception that hipkv.errors has for the status. */
struct failure {
    hipkv_status status;
    std::string text;
};

/* The values of a PyTorch tensor are not simply at its pointer, and its dispatcher may get them. */
struct needs_dispatcher {};

/* An array is no longer what its descriptor has cached. */
struct stale_descriptor {};

inline void check(hipkv_status status) {
    if (status != HIPKV_SUCCESS)
        throw failure{status, hipkv_last_error()};
}

/* The chain of parents ends at the operation. */
struct argument {
    std::string_view name;
    const argument *parent;

    /* Such as "mla_set.cache.data". */
    std::string path() const { return (parent ? parent->path() + "." : "") + std::string(name); }

    /* Whether path() is the operation and then `tail`, such as "cache.data". */
    bool is(std::string_view tail) const {
        const size_t dot = tail.rfind('.');
        if (!parent || tail.substr(dot + 1) != name)
            return false;
        return dot == tail.npos ? !parent->parent : parent->is(tail.substr(0, dot));
    }

    /* Worded like the library's own texts. */
    [[noreturn]] void refuse(hipkv_status status, const std::string &why) const {
        std::string text = "hipkv_" + path() + " " + why;
        throw failure{status, text.replace(text.find('.'), 1, ": ")};
    }

    [[noreturn]] void refuse_type(nb::handle value, const char *expected) const {
        refuse(HIPKV_ERROR_DTYPE,
               std::string("is a ") + nb::inst_name(value).c_str() + "; expected " + expected);
    }
};

} // namespace hk

#endif
