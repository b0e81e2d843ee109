/* hipkv._native. _native.pyi says what it offers. */
#include <nanobind/stl/string_view.h>

#include "call.h"
#include "layouts.h"

namespace {

void raise_failure(const std::exception_ptr &thrown, void * /*payload*/) {
    try {
        std::rethrow_exception(thrown);
    } catch (const hk::failure &failure) {
        const nb::object type = nb::module_::import_("hipkv.errors")
                                    .attr("_type_of")(failure.status, failure.text.c_str());
        PyErr_SetString(type.ptr(), failure.text.c_str());
    }
}

const char *python_type_of(const hk::field &field) {
    using kind = hk::field_kind;
    switch (field.kind) {
    case kind::int32:
    case kind::uint32:
    case kind::int64: return "int";
    case kind::float32:
    case kind::float64: return "float";
    case kind::tensor_list:
    case kind::data_list: return "Sequence[Array]";
    case kind::text:
    case kind::choice: return "str";
    default: return field.nested ? field.nested->name : "Array";
    }
}

nb::dict describe_operations() {
    nb::dict described;
    for (const hk::operation &operation : hk::operations) {
        nb::dict fields;
        for (const hk::field &field : operation.args->fields)
            fields[nb::cast(field.name)] = python_type_of(field);
        described[nb::cast(operation.name)] = fields;
    }
    return described;
}

nb::tuple device_info() {
    auto info = HIPKV_INIT(hipkv_device_info);
    hk::check(hipkv_get_device_info(&info));
    return nb::make_tuple(info.index, info.name, info.architecture, info.compute_units,
                          info.wave_size, info.shared_memory_bytes, info.runtime_version,
                          hipkv_dtype_name(info.fp8_dtype));
}

void load_cost_table(nb::handle path) {
    hk::check(hipkv_load_cost_table(path.is_none() ? nullptr : nb::cast<nb::bytes>(path).c_str()));
}

nb::object cost_table_path() {
    const char *path = nullptr;
    hk::check(hipkv_get_cost_table_path(&path));
    return path ? nb::object(nb::bytes(path)) : nb::none();
}

nb::dict format_info(hipkv_format format, int32_t page_size) {
    auto info = HIPKV_INIT(hipkv_format_info);
    hk::check(hipkv_get_format_info(format, page_size, &info));
    nb::dict fields;
    fields["name"] = info.name;
    fields["family"] = info.family == HIPKV_FAMILY_MLA ? "mla" : "indexer";
    fields["nope_dim"] = info.nope_dim;
    fields["rope_dim"] = info.rope_dim;
    fields["row_bytes"] = info.row_bytes;
    fields["scale_bytes_apart"] = info.scale_bytes_apart;
    fields["page_size_multiple"] = info.page_size_multiple;
    fields["page_alignment"] = info.page_alignment;
    fields["page_bytes"] = info.page_bytes;
    return fields;
}

nb::tuple decode_fault(int64_t record) {
    const hipkv_fault_info fault = hipkv_decode_fault(static_cast<hipkv_fault>(record));
    return nb::make_tuple(fault.kind, fault.row, fault.column);
}

} // namespace

NB_MODULE(_native, module) {
    nb::register_exception_translator(raise_failure);
    module.def("call", hk::call, nb::arg(), nb::arg(), nb::arg().none(), nb::arg() = false);
    module.def("device_info", device_info);
    module.def("load_cost_table", load_cost_table, nb::arg().none());
    module.def("cost_table_path", cost_table_path);
    module.def("format_info", format_info);
    module.def("decode_fault", decode_fault);
    module.def("sparse_mla_variant", hipkv_sparse_mla_variant);
    module.def("padded_heads", hipkv_padded_heads);
    module.def("routes_to_sparse_mla", hipkv_routes_to_sparse_mla);
    module.def("check_mla_dims", [](int32_t head_dim, int32_t nope_dim, int32_t rope_dim) {
        hk::check(hipkv_check_mla_dims(head_dim, nope_dim, rope_dim));
    });
    module.def("check_deepseek_v4_dims", [](int32_t head_dim, int32_t nope_dim, int32_t rope_dim) {
        hk::check(hipkv_check_deepseek_v4_dims(head_dim, nope_dim, rope_dim));
    });

    module.attr("version") = hipkv_version();
    module.attr("platform") = hipkv_platform();
    module.attr("architectures") = hipkv_architectures();
    module.attr("operations") = describe_operations();
    nb::dict constants;
    for (const hk::constant &constant : hk::constants)
        constants[nb::cast(constant.name)] = constant.value;
    module.attr("constants") = constants;
}
