#include "arrays.h"

#include <hipkv/device.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <utility>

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
    static nb::handle last_capsule; /* owned, so that no other object can take its address */
    static const exchange_api *last_api;
    if (capsule.is(last_capsule))
        return last_api;
    if (!PyCapsule_IsValid(capsule.ptr(), name))
        return nullptr;
    const auto *api = static_cast<const exchange_api *>(PyCapsule_GetPointer(capsule.ptr(), name));
    last_api = api->major == 1 && api->view ? api : nullptr;
    std::exchange(last_capsule, capsule.inc_ref()).dec_ref();
    return last_api;
}

enum class array_kind { other, blank, torch, torch_subclass }; /* as in hipkv._arrays.kind_of */

array_kind kind_of(nb::handle type) {
    static nb::handle last_type; /* owned, so that no other type can take its address */
    static array_kind last_kind;
    if (!type.is(last_type)) {
        const auto kind = static_cast<array_kind>(nb::cast<int>(helper("kind_of")(type)));
        last_kind = kind;
        std::exchange(last_type, type.inc_ref()).dec_ref(); /* which may let another thread in */
        return kind;
    }
    return last_kind;
}

bool is_empty(const nb::dlpack::dltensor &dl) {
    return std::count(dl.shape, dl.shape + dl.ndim, 0);
}

/* Where a tensor has no storage, its pointer is its offset from null. */
bool has_memory(nb::handle tensor, const nb::dlpack::dltensor &dl) {
    static const nb::handle storage_offset = PyUnicode_InternFromString("storage_offset");
    const uintptr_t address = reinterpret_cast<uintptr_t>(dl.data) + dl.byte_offset;
    if (address >> 40 || is_empty(dl))
        return true;
    return address != nb::cast<uintptr_t>(tensor.attr(storage_offset)()) * (dl.dtype.bits / 8);
}

/* What hipkv._arrays.geometry packs. */
struct packed_geometry {
    explicit packed_geometry(nb::handle bytes) {
        char *start = nullptr;
        Py_ssize_t size = 0;
        if (PyBytes_AsStringAndSize(bytes.ptr(), &start, &size) != 0)
            throw nb::python_error();
        const auto *words = reinterpret_cast<const int64_t *>(start);
        dtype = static_cast<hipkv_dtype>(words[0]);
        bits = static_cast<int32_t>(8 * words[1]);
        ndim = static_cast<int32_t>(static_cast<size_t>(size) / (2 * sizeof *words) - 1);
        shape = words + 2;
        strides = shape + ndim;
    }

    bool describes(const nb::dlpack::dltensor &dl, hipkv_dtype seen) const {
        enum { ANY_TYPE = -1 };
        bool is_same = ndim == dl.ndim && bits == dl.dtype.bits * dl.dtype.lanes &&
                       (dtype == seen || dtype == ANY_TYPE);
        /* An exporter may change a stride that nothing steps along. */
        for (int i = 0; i < ndim && is_same; i++)
            is_same = shape[i] == dl.shape[i] &&
                      (strides[i] == dl.strides[i] || shape[i] == 1 || is_empty(dl));
        return is_same;
    }

    hipkv_dtype dtype;
    int32_t bits, ndim;
    const int64_t *shape, *strides;
};

bool is_index(hipkv_dtype dtype) {
    return dtype == HIPKV_INT32 || dtype == HIPKV_INT64;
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

const std::vector<std::string> &written_paths_of(std::string_view operation) {
    using table = std::map<std::string, std::vector<std::string>, std::less<>>;
    static table paths; /* an initialiser that calls Python could deadlock with the GIL */
    if (paths.empty()) {
        auto found = nb::cast<table>(nb::module_::import_("hipkv._writes").attr("WRITTEN_PATHS"));
        paths.merge(found);
    }
    const auto entry = paths.find(operation);
    if (entry == paths.end())
        throw nb::value_error("this operation's function lacks @writes");
    return entry->second;
}

} // namespace

call_arrays::call_arrays(std::string_view operation, bool is_dispatched)
    : written_paths_(written_paths_of(operation)), is_dispatched_(is_dispatched) {}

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
    dl.dtype = held.dtype();
    const auto disguised = nb::cast<hipkv_dtype>(exported[1]);
    return {dl, disguised ? disguised : dtype_of(held.dtype())};
}

call_arrays::view call_arrays::import_dlpack(nb::handle array, const exchange_api *api,
                                             const argument &name) {
    if (!api)
        return import_capsule(array, name);
    view seen;
    if (api->view(array.ptr(), &seen.dl) != 0)
        throw nb::python_error();
    seen.dtype = dtype_of(seen.dl.dtype);
    return seen;
}

call_arrays::view call_arrays::import_blank(nb::handle blank) {
    const packed_geometry geometry(blanks_.emplace_back(blank.attr("geometry")));
    nb::dlpack::dltensor dl;
    /* A plan follows no pointer, but a null one would leave its argument out. */
    dl.data = reinterpret_cast<void *>(uintptr_t{256});
    dl.dtype = {0, static_cast<uint8_t>(geometry.bits), 1};
    dl.ndim = geometry.ndim;
    dl.shape = const_cast<int64_t *>(geometry.shape);
    dl.strides = const_cast<int64_t *>(geometry.strides);
    return {dl, geometry.dtype};
}

void call_arrays::refuse_wrapper(const argument &name) const {
    if (!is_dispatched_)
        throw needs_dispatcher{};
    name.refuse(HIPKV_ERROR_UNSUPPORTED,
                "has no strided memory of its own, as a sparse, quantised, "
                "wrapped or freed tensor; expected a plain one");
}

call_arrays::view call_arrays::import_torch(nb::handle tensor, const exchange_api *api,
                                            const argument &name) {
    view seen;
    try {
        seen = import_dlpack(tensor, api, name);
    } catch (const nb::python_error &error) {
        if (!error.matches(PyExc_Exception))
            throw;
        refuse_wrapper(name);
    }
    if (!has_memory(tensor, seen.dl))
        refuse_wrapper(name);
    static const nb::handle is_neg = PyUnicode_InternFromString("is_neg");
    if (tensor.attr(is_neg)().ptr() == Py_True)
        name.refuse(HIPKV_ERROR_UNSUPPORTED, nb::cast<std::string>(helper("NEGATED")));
    if (std::any_of(written_paths_.begin(), written_paths_.end(),
                    [&](const std::string &path) { return name.is(path); }))
        written_.append(tensor);
    return seen;
}

call_arrays::view call_arrays::import(nb::handle array, const argument &name, bool may_be_on_host) {
    const array_kind kind = kind_of(array.type());
    if (kind == array_kind::blank)
        return import_blank(array);
    if (kind == array_kind::torch_subclass && !is_dispatched_)
        throw needs_dispatcher{};
    const exchange_api *api = exchange_api_of(array);
    const view seen = kind == array_kind::other ? import_dlpack(array, api, name)
                                                : import_torch(array, api, name);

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
        name.refuse(HIPKV_ERROR_UNSUPPORTED,
                    std::string("has type ") +
                        nb::str(nb::getattr(array, "dtype", nb::none())).c_str() +
                        ", which hipkv does not know");
    /* The library refuses a higher rank, and says which it expected. */
    hipkv_tensor tensor = {seen.data(), seen.dtype, seen.dl.ndim, {}, {}};
    bool has_stride = false, has_steps = false;
    for (int i = 0; i < tensor.rank && i < HIPKV_MAX_RANK; i++) {
        tensor.shape[i] = seen.dl.shape[i];
        tensor.strides[i] = tensor.shape[i] == 1 ? 1 : seen.dl.strides[i];
        has_stride |= tensor.strides[i] != 0;
        has_steps |= tensor.shape[i] > 1;
    }
    /* To the library, strides that are all zero mean a dense tensor. */
    if (has_steps && !has_stride && !is_empty(seen.dl))
        name.refuse(HIPKV_ERROR_UNSUPPORTED,
                    "is one element, broadcast; expected a stride that is not 0");
    return tensor;
}

void *call_arrays::scalar(nb::handle array, const argument &name, hipkv_dtype dtype) {
    const view seen = import(array, name);
    if (seen.dtype != dtype)
        name.refuse(is_index(seen.dtype) == is_index(dtype) ? HIPKV_ERROR_UNSUPPORTED
                                                            : HIPKV_ERROR_DTYPE,
                    std::string("has type ") + hipkv_dtype_name(seen.dtype) + "; expected " +
                        hipkv_dtype_name(dtype));
    int64_t count = 1;
    for (int i = 0; i < seen.dl.ndim; i++)
        count *= seen.dl.shape[i];
    if (count != 1)
        name.refuse(HIPKV_ERROR_ARGUMENT, "has " + std::to_string(count) + " elements; expected 1");
    return seen.data();
}

void *call_arrays::data(nb::handle array, const argument &name, nb::handle geometry,
                        bool may_be_on_host) {
    const view seen = import(array, name, may_be_on_host);
    if (geometry && !packed_geometry(geometry).describes(seen.dl, seen.dtype))
        throw stale_descriptor{};
    return seen.data();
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

void call_arrays::mark_written() const {
    static nb::handle mark; /* owned, once a tensor was written */
    if (written_.size() == 0)
        return;
    if (!mark)
        mark = helper("version_bumper")().release();
    mark(written_);
}

} // namespace hk
