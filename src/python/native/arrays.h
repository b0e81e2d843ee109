/* The arrays of one call, from any framework that speaks DLPack. */
#ifndef HK_PYTHON_ARRAYS_H
#define HK_PYTHON_ARRAYS_H

#include <hipkv/tensor.h>
#include <nanobind/ndarray.h>

#include <vector>

#include "argument.h"

namespace hk {

struct exchange_api;

/* Checks that they share one device of this build's kind. Views last as long as this object. */
class call_arrays {
  public:
    call_arrays(std::string_view operation, bool is_dispatched);

    hipkv_tensor tensor(nb::handle array, const argument &name);
    /* The address of an array of one element. */
    void *scalar(nb::handle array, const argument &name, hipkv_dtype dtype);
    /* The address of an array that the caller has described. If it has not the `geometry` that
     * hipkv._arrays.geometry packed, this throws stale_descriptor. */
    void *data(nb::handle array, const argument &name, nb::handle geometry = {},
               bool may_be_on_host = false);

    /* The framework's current stream, and memory from its allocator. */
    void *stream() const;
    void *allocate(size_t bytes, const argument &name);

    /* Tells autograd that the operation's outputs have changed. */
    void mark_written() const;

  private:
    struct view {
        nb::dlpack::dltensor dl;
        hipkv_dtype dtype;
        void *data() const { return static_cast<char *>(dl.data) + dl.byte_offset; }
    };

    view import(nb::handle array, const argument &name, bool may_be_on_host = false);
    view import_capsule(nb::handle array, const argument &name);
    view import_dlpack(nb::handle array, const exchange_api *api, const argument &name);
    view import_blank(nb::handle blank);
    view import_torch(nb::handle tensor, const exchange_api *api, const argument &name);
    [[noreturn]] void refuse_wrapper(const argument &name) const;
    void check_device(nb::dlpack::device device, const argument &name) const;

    const std::vector<std::string> &written_paths_;
    bool is_dispatched_;
    nb::list written_;
    nb::object first_;
    const exchange_api *first_api_ = nullptr;
    nb::dlpack::device device_;
    std::vector<nb::ndarray<nb::ro>> imported_;
    std::vector<nb::object> blanks_;
    nb::object workspace_;
};

} // namespace hk

#endif
