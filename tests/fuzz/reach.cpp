#include "reach.h"

#include <map>

#include "input.h"

namespace {

using kind = hk::field_kind;

std::map<std::string, bool> is_reached;

// Zero is the default, which a mutation finds at once. So are the types of indices.
void note_choice(const hk::field &field, int32_t value) {
    for (const hk::constant &choice : *field.choices)
        if (choice.value && choice.name.substr(0, 3) != "int")
            is_reached[std::string(field.name) + " " + std::string(choice.name)] |=
                choice.value == value;
}

void note_fields(const hk::layout &layout, const char *start) {
    for (const hk::field &field : layout.fields) {
        const char *at = start + field.offset;
        const std::string name = layout.name + ("." + std::string(field.name));
        switch (field.kind) {
        case kind::choice: note_choice(field, get<int32_t>(at)); break;
        case kind::inline_struct: note_fields(*field.nested, at); break;
        case kind::tensor: is_reached[name] |= get<hipkv_tensor>(at).rank != 0; break;
        case kind::struct_pointer:
            if (get<const char *>(at))
                note_fields(*field.nested, get<const char *>(at));
            [[fallthrough]];
        case kind::tensor_list:
        case kind::data_list: is_reached[name] |= get<const char *>(at) != nullptr; break;
        default: break;
        }
    }
}

} // namespace

void note_call(const hk::operation &operation, const void *args) {
    is_reached["hipkv_" + std::string(operation.name)] = true;
    note_fields(*operation.args, static_cast<const char *>(args));
}

std::string unreached() {
    for (const hk::operation &operation : hk::operations)
        is_reached.try_emplace("hipkv_" + std::string(operation.name), false);
    std::string lines;
    for (const auto &[name, is] : is_reached)
        if (!is)
            lines += name + "\n";
    return lines;
}
