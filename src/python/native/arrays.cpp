#include "arrays.h"

#include <hipkv/device.h>
#include <nanobind/stl/string.h>

namespace hk {

/* DLPack 1.3's DLPackExchangeAPI. It reads an array with no Python call and no allocation. */
struct exchange_api {
    uint32_t major, minor;
    void *previous_api, *allocator, *export_owned, *import_owned;
    int (*view)(void *array, nb::dlpack::dltensor *out);
    int (*current_stream)(int32_t device_type, int32_t device_id, void **out);
};

namespace {

namespace device = nb::device;

nb::object helper(const char *name) {
    static const nb::handle arrays = nb::module_::import_("hipkv._arrays").release();
    return arrays.attr(name);
}

const exchange_api *exchange_api_of(nb::handle array) {
    static const nb::handle attribute = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
    const char *name = "dlpack_exchange_api";
    const nb::object capsule = nb::getattr(array.type(), attribute, nb::none());
    if (!PyCapsule_IsValid(capsule.ptr(), name))
        return nullptr;
    const auto *api = static_cast<const exchange_api *>(PyCapsule_GetPointer(capsule.ptr(), name));
    return api->major == 1 && api->view ? api : nullptr;
}

hipkv_dtype dtype_of(nb::dlpack::dtype type) {
    enum { INT = 0, UINT = 1, FLOAT = 2, BFLOAT = 4, E4M3_FN = 10, E4M3_FNUZ = 11, E5M2 = 12 };
    static constexpr struct {
        uint8_t code, bits;
        hipkv_dtype dtype;
    } known[] = {{BFLOAT, 16, HIPKV_BF16},     {INT, 32, HIPKV_INT32},
                 {INT, 64, HIPKV_INT64},       {FLOAT, 16, HIPKV_FP16},
                 {FLOAT, 32, HIPKV_FP32},      {UINT, 8, HIPKV_UINT8},
                 {E4M3_FN, 8, HIPKV_FP8_E4M3}, {E4M3_FNUZ, 8, HIPKV_FP8_E4M3_FNUZ},
                 {E5M2, 8, HIPKV_FP8_E5M2}};
    for (const auto &each : known)
        if (each.code == type.code && each.bits == type.bits && type.lanes == 1)
            return each.dtype;
    return HIPKV_DTYPE_NONE;
}

/* The platform whose build takes such memory. */
std::string_view platform_for(int32_t device_type) {
    switch (device_type) {
    case device::cpu::value:
    case device::cuda_host::value:
    case device::rocm_host::value: return "emulator";
    case device::cuda::value:
    case device::cuda_managed::value: return "nvidia";
    case device::rocm::value: return "amd";
    default: return "";
    }
}

std::string place_of(std::string_view platform) {
    return platform == "emulator" ? "the CPU"
           : platform == "nvidia" ? "an NVIDIA GPU"
           : platform == "amd"    ? "an AMD GPU"
                                  : "an unknown device";
}

} // namespace

void call_arrays::check_device(nb::dlpack::device device, const argument &name) const {
    static const std::string_view built_for = hipkv_platform();
    const std::string_view needed = platform_for(device.device_type);
    if (needed != built_for) {
        std::string why = "is on " + place_of(needed) + "; expected " + place_of(built_for) +
                          ", since this hipkv was built for " + hipkv_platform() + ". Move it";
        if (!needed.empty())
            why += ", or reinstall hipkv: HIPKV_PLATFORM=" + std::string(needed) +
                   " pip install --force-reinstall --no-cache-dir PATH_OR_GIT_URL";
        name.refuse(HIPKV_ERROR_WRONG_DEVICE, why);
    }
    if (first_ && device.device_id != device_.device_id)
        name.refuse(HIPKV_ERROR_WRONG_DEVICE, "is on device " + std::to_string(device.device_id) +
                                                  "; expected the other arrays' device, " +
                                                  std::to_string(device_.device_id));
}

call_arrays::view call_arrays::import_capsule(nb::handle array, const argument &name) {
    if (!nb::hasattr(array, "__dlpack__"))
        name.refuse_type(array, "an array that supports DLPack");
    const nb::object exported = helper("export")(array, name.path());
    const auto &held = imported_.emplace_back(nb::cast<nb::ndarray<nb::ro>>(exported[0]));
    nb::dlpack::dltensor dl;
    dl.data = const_cast<void *>(held.data());
    dl.device = {held.device_type(), held.device_id()};
    dl.ndim = static_cast<int32_t>(held.ndim());
    dl.shape = const_cast<int64_t *>(held.shape_ptr());
    dl.strides = const_cast<int64_t *>(held.stride_ptr());
    const auto disguised = nb::cast<hipkv_dtype>(exported[1]);
    return {dl, disguised ? disguised : dtype_of(held.dtype())};
}

call_arrays::view call_arrays::import(nb::handle array, const argument &name, bool may_be_on_host) {
    view seen;
    const exchange_api *api = exchange_api_of(array);
    if (!api)
        seen = import_capsule(array, name);
    else if (api->view(array.ptr(), &seen.dl) == 0)
        seen.dtype = dtype_of(seen.dl.dtype);
    else
        throw nb::python_error();

    if (may_be_on_host && platform_for(seen.dl.device.device_type) == "emulator")
        return seen;
    check_device(seen.dl.device, name);
    if (!first_) {
        first_ = nb::borrow(array);
        first_api_ = api;
        device_ = seen.dl.device;
    }
    return seen;
}

hipkv_tensor call_arrays::tensor(nb::handle array, const argument &name) {
    const view seen = import(array, name);
    if (!seen.dtype)
        name.refuse(HIPKV_ERROR_DTYPE,
                    std::string("has type ") +
                        nb::str(nb::getattr(array, "dtype", nb::none())).c_str() +
                        ", which hipkv does not know");
    /* The library refuses a higher rank, and says which it expected. */
    hipkv_tensor tensor = {seen.data(), seen.dtype, seen.dl.ndim, {}, {}};
    bool has_stride = false, has_steps = false, is_empty = false;
    for (int i = 0; i < tensor.rank && i < HIPKV_MAX_RANK; i++) {
        tensor.shape[i] = seen.dl.shape[i];
        tensor.strides[i] = tensor.shape[i] == 1 ? 1 : seen.dl.strides[i];
        has_stride |= tensor.strides[i] != 0;
        has_steps |= tensor.shape[i] > 1;
        is_empty |= tensor.shape[i] == 0;
    }
    /* To the library, strides that are all zero mean a dense tensor. */
    if (has_steps && !has_stride && !is_empty)
        name.refuse(HIPKV_ERROR_UNSUPPORTED,
                    "is one element, broadcast; expected a stride that is not 0");
    return tensor;
}

void *call_arrays::scalar(nb::handle array, const argument &name, hipkv_dtype dtype) {
    const view seen = import(array, name);
    if (seen.dtype != dtype)
        name.refuse(HIPKV_ERROR_DTYPE, std::string("has type ") + hipkv_dtype_name(seen.dtype) +
                                           "; expected " + hipkv_dtype_name(dtype));
    int64_t count = 1;
    for (int i = 0; i < seen.dl.ndim; i++)
        count *= seen.dl.shape[i];
    if (count != 1)
        name.refuse(HIPKV_ERROR_ARGUMENT, "has " + std::to_string(count) + " elements; expected 1");
    return seen.data();
}

void *call_arrays::data(nb::handle array, const argument &name, bool may_be_on_host) {
    return import(array, name, may_be_on_host).data();
}

void *call_arrays::stream() const {
    void *stream = nullptr;
    if (!first_ || platform_for(device_.device_type) == "emulator")
        return stream;
    if (!first_api_)
        return reinterpret_cast<void *>(nb::cast<uintptr_t>(helper("current_stream")(first_)));
    if (first_api_->current_stream(device_.device_type, device_.device_id, &stream) != 0)
        throw nb::python_error();
    return stream;
}

void *call_arrays::allocate(size_t bytes, const argument &name) {
    workspace_ = helper("empty")(first_, nb::make_tuple(bytes), "uint8");
    return data(workspace_, name);
}

} // namespace hk
