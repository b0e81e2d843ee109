#include "call.h"

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <cstring>
#include <limits>
#include <memory_resource>

#include "arrays.h"
#include "layouts.h"

namespace hk {
namespace {

template <typename Entry>
const Entry *find(const std::vector<Entry> &entries, std::string_view name) {
    const auto found = std::find_if(entries.begin(), entries.end(),
                                    [&](const Entry &entry) { return entry.name == name; });
    return found == entries.end() ? nullptr : &*found;
}

template <typename Value>
void store(char *to, Value value) {
    memcpy(to, &value, sizeof value);
}

template <typename Value>
Value convert(nb::handle value, const argument &name, const char *expected) {
    Value converted{};
    if (!nb::try_cast(value, converted))
        name.refuse_type(value, expected);
    return converted;
}

template <typename Integer>
Integer integer(nb::handle value, const argument &name) {
    using limits = std::numeric_limits<Integer>;
    Integer converted{};
    if (nb::try_cast(value, converted))
        return converted;
    if (!nb::isinstance<nb::int_>(value))
        name.refuse_type(value, "an integer");
    name.refuse(HIPKV_ERROR_ARGUMENT, std::string("is ") + nb::str(value).c_str() + "; expected " +
                                          std::to_string(limits::min()) + " to " +
                                          std::to_string(limits::max()));
}

int32_t choose(const std::vector<constant> &choices, nb::handle value, const argument &name) {
    const auto given = convert<std::string_view>(value, name, "a string");
    if (const constant *choice = find(choices, given))
        return choice->value;
    std::string why = "is '" + std::string(given) + "'; expected one of";
    for (const constant &choice : choices)
        why += " " + std::string(choice.name);
    name.refuse(HIPKV_ERROR_UNSUPPORTED, why);
}

/* Engines hold MLA rows, and lists of keys, as [rows, 1, width]. Dropping the head here spares
 * Python the views. */
hipkv_tensor without_mla_head(hipkv_tensor tensor, const layout &owner, std::string_view name) {
    if (tensor.rank != 3 || tensor.shape[1] != 1 ||
        (name != "nope" && name != "rope" && name != "rope_out" &&
         strcmp(owner.name, "hipkv_keys")))
        return tensor;
    if (!tensor.strides[0] && !tensor.strides[2]) /* which would come to mean dense */
        return tensor;
    return {tensor.data,
            tensor.dtype,
            2,
            {tensor.shape[0], tensor.shape[2]},
            {tensor.strides[0], tensor.strides[2], 0, 0}};
}

/* Owns the structs of one call. */
class struct_builder {
  public:
    explicit struct_builder(call_arrays &arrays) : arrays_(arrays) {}

    char *build(const layout &type, const nb::dict &fields, const argument &name) {
        return fill(allocate(type.size), type, fields, name);
    }

  private:
    char *allocate(size_t bytes) {
        return static_cast<char *>(memset(memory_.allocate(bytes), 0, bytes));
    }

    char *fill(char *to, const layout &type, const nb::dict &fields, const argument &name) {
        if (type.starts_with_size)
            store(to, static_cast<uint32_t>(type.size));
        for (const auto [key, value] : fields) {
            if (value.is_none())
                continue;
            const argument member = {nb::cast<std::string_view>(key), &name};
            const field *target = find(type.fields, member.name);
            if (!target)
                member.refuse(HIPKV_ERROR_DTYPE, std::string("is no field of ") + type.name);
            set(to + target->offset, type, *target, value, member);
        }
        return to;
    }

    char *fill_from(char *to, const layout &type, nb::handle descriptor, const argument &name) {
        static const nb::handle attribute = PyUnicode_InternFromString("_struct");
        if (!nb::hasattr(descriptor.type(), attribute))
            name.refuse_type(descriptor, (std::string("the descriptor of a ") + type.name).c_str());
        for (int tries = 0; tries < 2; tries++) {
            try {
                return fill(to, type, nb::cast<nb::dict>(descriptor.attr(attribute)), name);
            } catch (const stale_descriptor &) {
                memset(to, 0, type.size);
                descriptor.attr("__dict__").attr("pop")(attribute, nb::none());
            }
        }
        name.refuse(HIPKV_ERROR_UNSUPPORTED,
                    "has an array whose memory differs from its shape, strides or type");
    }

    /* A descriptor gives (array, geometry), or (list of arrays, geometry, their count). */
    void *described(nb::handle value, bool is_list, bool may_be_on_host, const argument &name) {
        const auto parts = nb::cast<nb::tuple>(value);
        const nb::object first = parts[0], geometry = parts[1];
        const auto data = [&](nb::handle array) {
            return arrays_.data(array, name, geometry, may_be_on_host);
        };
        if (!is_list)
            return data(first);
        const nb::tuple arrays(first);
        if (arrays.size() != nb::cast<size_t>(parts[2]))
            throw stale_descriptor{};
        return list(arrays, data);
    }

    template <typename Convert>
    char *list(nb::handle values, const Convert &convert_one) {
        const nb::tuple items(values);
        constexpr size_t size = sizeof(decltype(convert_one(values)));
        char *converted = allocate((items.size() + 1) * size);
        for (size_t i = 0; i < items.size(); i++)
            store(converted + i * size, convert_one(items[i]));
        return converted;
    }

    void set(char *to, const layout &owner, const field &target, nb::handle value,
             const argument &name) {
        const layout *nested = target.nested;
        const auto tensor = [&](nb::handle array) { return arrays_.tensor(array, name); };
        switch (target.kind) {
        case field_kind::int32: return store(to, integer<int32_t>(value, name));
        case field_kind::uint32: return store(to, integer<uint32_t>(value, name));
        case field_kind::int64: return store(to, integer<int64_t>(value, name));
        case field_kind::float64: return store(to, convert<double>(value, name, "a number"));
        case field_kind::float32:
            return store(to, static_cast<float>(convert<double>(value, name, "a number")));
        case field_kind::text: return store(to, convert<const char *>(value, name, "a string"));
        case field_kind::choice: return store(to, choose(*target.choices, value, name));
        case field_kind::tensor:
            return store(to, without_mla_head(tensor(value), owner, name.name));
        case field_kind::int32_pointer: return store(to, arrays_.scalar(value, name, HIPKV_INT32));
        case field_kind::float32_pointer: return store(to, arrays_.scalar(value, name, HIPKV_FP32));
        case field_kind::data_pointer:
        case field_kind::data_list:
            return store(to, described(value, target.kind == field_kind::data_list,
                                       /*may_be_on_host=*/!strcmp(owner.name, "hipkv_pool"), name));
        case field_kind::tensor_list: return store(to, list(value, tensor));
        case field_kind::inline_struct: fill_from(to, *nested, value, name); return;
        case field_kind::struct_pointer:
            return store(to, fill_from(allocate(nested->size), *nested, value, name));
        }
    }

    call_arrays &arrays_;
    char stack_[4096];
    std::pmr::monotonic_buffer_resource memory_{stack_, sizeof stack_};
};

/* `answer` gets the hipkv.Plan, if there is one. */
hipkv_launch read_launch(nb::handle given, call_arrays &arrays, nb::object &answer,
                         const argument &name) {
    auto launch = HIPKV_INIT(hipkv_launch);
    if (given.is_none())
        return launch;
    static const nb::handle pdl_key = PyUnicode_InternFromString("pdl"),
                            fault_key = PyUnicode_InternFromString("fault"),
                            workspace_key = PyUnicode_InternFromString("workspace"),
                            plan_key = PyUnicode_InternFromString("plan");
    if (!nb::hasattr(given.type(), pdl_key))
        name.refuse_type(given, "a hipkv.Launch");
    if (nb::bool_(given.attr(pdl_key)))
        launch.flags |= HIPKV_LAUNCH_PDL;
    if (const nb::object fault = given.attr(fault_key); !fault.is_none())
        launch.fault =
            static_cast<hipkv_fault *>(arrays.scalar(fault, {"fault", &name}, HIPKV_INT64));
    if (const nb::object array = given.attr(workspace_key); !array.is_none()) {
        const argument member = {"workspace", &name};
        const hipkv_tensor workspace = arrays.tensor(array, member);
        if (workspace.rank != 1 || workspace.strides[0] != 1)
            member.refuse(HIPKV_ERROR_ARGUMENT, "must have one dimension, with stride 1");
        launch.workspace = workspace.data;
        launch.workspace_bytes = workspace.shape[0] * hipkv_dtype_size(workspace.dtype);
    }
    if (const nb::object plan = given.attr(plan_key); !plan.is_none()) {
        if (!nb::hasattr(plan.type(), "num_kernels"))
            argument{"plan", &name}.refuse_type(plan, "a hipkv.Plan");
        answer = plan;
    }
    return launch;
}

hipkv_status run(const operation &op, const void *args, const hipkv_launch &launch) {
    const nb::gil_scoped_release unlocked;
    return op.run(args, &launch);
}

void fill_and_run(std::string_view name, const nb::dict &fields, nb::handle given_launch,
                  bool is_dispatched) {
    const operation *op = find(operations, name);
    if (!op)
        throw nb::value_error("no such operation");
    const argument root = {name, nullptr}, launch_name = {"launch", &root};
    call_arrays arrays(name, is_dispatched);
    struct_builder structs(arrays);
    const char *args = structs.build(*op->args, fields, root);
    nb::object answer;
    auto plan = HIPKV_INIT(hipkv_plan);
    hipkv_launch launch = read_launch(given_launch, arrays, answer, launch_name);
    launch.plan = answer ? &plan : nullptr;
    launch.stream = arrays.stream();

    /* A refused call launches nothing, so only those that need a workspace pay for a plan. */
    hipkv_status status = run(*op, args, launch);
    if (status == HIPKV_ERROR_WORKSPACE && !launch.workspace) {
        hipkv_launch planning = launch;
        planning.plan = &plan;
        status = op->run(args, &planning);
        if (status == HIPKV_SUCCESS) {
            launch.workspace = arrays.allocate(plan.workspace_bytes, {"workspace", &launch_name});
            launch.workspace_bytes = plan.workspace_bytes;
            status = run(*op, args, launch);
        }
    }
    check(status);
    if (answer)
        answer.attr("_set")(plan.num_kernels, plan.workspace_bytes, plan.kernel);
    else
        arrays.mark_written();
}

/* See hipkv._tracers. */
bool is_watched() {
    static nb::handle hints; /* owned, once PyTorch is loaded */
    static const nb::handle tracers = nb::module_::import_("hipkv._tracers").release();
    if (!hints) {
        nb::object found = tracers.attr("hints")();
        if (found.is_none())
            return false;
        hints = found.release();
    }
    for (const nb::handle hint : nb::borrow<nb::tuple>(hints))
        if (nb::bool_(hint()))
            return nb::cast<bool>(tracers.attr("is_watched")());
    return false;
}

} // namespace

bool call(std::string_view name, const nb::dict &fields, nb::handle launch, bool is_dispatched) {
    if (!is_dispatched && is_watched())
        return false;
    try {
        fill_and_run(name, fields, launch, is_dispatched);
        return true;
    } catch (const needs_dispatcher &) {
        return false;
    }
}

} // namespace hk
