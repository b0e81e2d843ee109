"""usage: read_headers.py OUTPUT HEADER...

Writes the tables that layouts.h declares, so that a new operation or field needs no binding code.
Only names and types are read here; the compiler supplies every offset and value.
"""

import re
import sys
from pathlib import Path

KINDS = {
    "int32_t": "int32",
    "uint32_t": "uint32",
    "int64_t": "int64",
    "float": "float32",
    "double": "float64",
    "char *": "text",
    "hipkv_tensor": "tensor",
    "hipkv_tensor *": "tensor_list",
    "int32_t *": "int32_pointer",
    "float *": "float32_pointer",
    "void *": "data_pointer",
    "void **": "data_list",
}


def constants_in(text: str) -> list[str]:
    return re.findall(r"\bHIPKV_(\w+) =", text)


class Tables:
    def __init__(self, headers: str) -> None:
        self.structs = dict(re.findall(r"typedef struct (\w+) \{(.*?)\}", headers, re.S))
        for struct, alias in re.findall(r"typedef (hipkv_\w+_args) (\w+);", headers):
            self.structs[alias] = self.structs[struct]
        self.enums = dict(re.findall(r"typedef int32_t (\w+);\s*enum \{(.*?)\}", headers, re.S))
        self.definitions: dict[str, str] = {}

    def choices(self, enum: str) -> str:
        names = constants_in(self.enums[enum])
        prefix = names[0].split("_")[0] + "_"
        rows = "".join(
            f'{{"{name.removeprefix(prefix).lower()}", HIPKV_{name}}}, ' for name in names
        )
        self.definitions[enum] = f"const std::vector<constant> {enum}_choices = {{{rows}}};"
        return f"&{enum}_choices"

    def field(self, struct: str, type_: str, name: str) -> str:
        nested = choices = "nullptr"
        pointee = type_.removesuffix(" *")
        if type_ in KINDS:
            kind = KINDS[type_]
        elif type_ in self.enums:
            kind, choices = "choice", self.choices(type_)
        elif pointee in self.structs:
            kind = "inline_struct" if pointee == type_ else "struct_pointer"
            nested = self.layout(pointee)
        else:
            sys.exit(f"{struct}.{name} has type {type_}, which the Python binding cannot fill")
        return f'{{"{name}", offsetof({struct}, {name}), field_kind::{kind}, {nested}, {choices}}}'

    def layout(self, struct: str) -> str:
        body = re.sub(r"\bconst\b ?", "", self.structs[struct])
        members = re.findall(r"(\w+[ *]+)([^;]+);", body)
        rows = "".join(
            f"\n    {self.field(struct, type_.strip(), name)},"
            for type_, name in members
            if name != "struct_size"
        )
        has_size = str(members[0][1] == "struct_size").lower()
        value = f'{{"{struct}", sizeof({struct}), {has_size}, {{{rows}}}}}'
        self.definitions[struct] = f"const layout {struct}_layout = {value};"
        return f"&{struct}_layout"


def main(output: str, *paths: str) -> None:
    headers = "".join(Path(path).read_text() for path in paths)
    headers = re.sub(r"/\*.*?\*/", "", headers, flags=re.S)
    tables = Tables(headers)
    operations = [
        f'    {{"{name}", {tables.layout(args)}, untyped<{args}, hipkv_{name}>}},'
        for name, args in re.findall(
            r"hipkv_(\w+)\(\s*const (\w+) \*args,\s*const hipkv_launch \*launch\)", headers
        )
    ]
    lines = [
        '#include "layouts.h"',
        "namespace hk {",
        *tables.definitions.values(),
        "const std::vector<operation> operations = {",
        *operations,
        "};",
        "const std::vector<constant> constants = {",
        *(f'    {{"{name}", HIPKV_{name}}},' for name in constants_in(headers)),
        "};",
        "}",
    ]
    Path(output).write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
