"""usage: check_upstream_signatures.py FOLDER...

Holds each drop-in against its namesake in the unpacked wheels, whose source is parsed and not run.
Every call that upstream's signature allows must mean the same to ours.
"""

import ast
import functools
import importlib
import inspect
import sys
from inspect import Parameter
from pathlib import Path

# Where each module's namesakes are. The first file that defines a name counts.
SOURCES = {
    "vllm": [
        "vllm/_custom_ops.py",
        "vllm/v1/attention/ops/rocm_aiter_mla_sparse.py",
        "vllm/v1/attention/backends/mla/rocm_aiter_mla_sparse.py",
        "vllm/v1/attention/backends/mla/compressor_utils.py",
        "vllm/v1/attention/backends/mla/sparse_swa.py",
        "vllm/models/deepseek_v4/amd/rocm.py",
        "vllm/models/deepseek_v4/sparse_mla.py",
        "vllm/models/deepseek_v4/common/ops/fused_indexer_q.py",
        "vllm/models/deepseek_v41/common/ops/fused_compress_quant_cache.py",
        "vllm/models/deepseek_v41/common/ops/indexer_k_store.py",
        "vllm/models/glm5next/amd/ops/kpool_compress.py",
        "vllm/models/glm5next/nvidia/ops/kpool_compress.py",
        "vllm/model_executor/kernels/attention/dsa/candidate_blocks.py",
        "vllm/_aiter_ops.py",
    ],
    "flash_mla": [
        "vllm/third_party/flashmla/flash_mla_interface.py",
        "vllm/v1/attention/ops/flashmla.py",
    ],
    "deep_gemm": ["vllm/third_party/deep_gemm/_C.py"],
    "sglang": [
        "sglang/kernels/ops/kvcache/dsa_index_k_cache.py",
        "sglang/kernels/ops/kvcache/mla_buffer.py",
        "sglang/kernels/ops/kvcache/triton_store_cache.py",
        "sglang/kernels/ops/attention/dsa/dequant_k_cache.py",
        "sglang/kernels/ops/attention/dsa/paged_mqa_logits.py",
        "sglang/kernels/ops/attention/dsa/tilelang_kernel.py",
        "sglang/kernels/ops/attention/dsa/transform_index.py",
        "sglang/kernels/ops/attention/dsa/triton_sparse_mla.py",
        "sglang/kernels/ops/attention/dsa/triton_sparse_mla_decode.py",
        "sglang/kernels/ops/attention/dsv4/topk.py",
        "sglang/kernels/ops/quantization/act_quant_tilelang.py",
        "sglang/kernels/ops/quantization/dsa_quant_k_cache.py",
        "sglang/srt/layers/attention/hip_flash_mla.py",
    ],
    "tokenspeed": ["tokenspeed_kernel/ops/kvcache/triton.py"],
}

# These follow an older release, another package or compiled code, as docs/upstream.md says.
WITHOUT_SOURCE = {
    "vllm": {
        "advance_step",
        "block_tables_transform",
        "copy_blocks",
        "fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert",
        "kv_cache_update_op",
    },
    "deep_gemm": {
        "fp8_mqa_logits",
        "fp8_paged_mqa_logits",
        "get_num_sms",
        "get_paged_mqa_logits_metadata",
    },
    "sglang": {"fast_topk_transform_fused", "fast_topk_transform_ragged_fused", "fast_topk_v2"},
}

# It changes no result, and keeps the default of hipkv 0.1.
OWN_DEFAULTS = {"enable_pdl"}

# Upstream's constants that serve as defaults.
CONSTANTS = {"INDEX_HEAD_DIM": "128"}


@functools.cache
def functions_in(path):
    """Also the module's callable objects, as their `__call__` without `self`."""
    module = ast.parse(path.read_text())
    functions = {node.name: node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)}
    calls = {}
    for node in module.body:
        if isinstance(node, ast.ClassDef):
            for method in node.body:
                if getattr(method, "name", "") == "__call__":
                    del method.args.args[0]
                    calls[f"{node.name}()"] = method
        elif isinstance(node, ast.Assign) and ast.unparse(node.value) in calls:
            functions[ast.unparse(node.targets[0])] = calls[ast.unparse(node.value)]
    return functions


def upstream_parameters(function):
    """(name, kind, the source of its default or None) of each."""
    arguments = function.args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    groups = {
        Parameter.POSITIONAL_OR_KEYWORD: zip(positional, defaults, strict=True),
        Parameter.VAR_POSITIONAL: [(arguments.vararg, None)],
        Parameter.KEYWORD_ONLY: zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
        Parameter.VAR_KEYWORD: [(arguments.kwarg, None)],
    }
    return [
        (argument.arg, kind, default and ast.unparse(default))
        for kind, group in groups.items()
        for argument, default in group
        if argument
    ]


def differences(ours, theirs):
    parameters = dict(inspect.signature(ours).parameters)
    order = list(parameters)
    for position, (name, kind, default) in enumerate(upstream_parameters(theirs)):
        own, value = parameters.pop(name, None), CONSTANTS.get(default, default)
        if own is None:
            yield f"lacks {name}"
        elif kind != Parameter.KEYWORD_ONLY and (own.kind, order.index(name)) != (kind, position):
            yield f"does not take {name} as argument {position}"
        elif value is not None and repr(own.default) != value and name not in OWN_DEFAULTS:
            yield f"does not give {name} the default {default}"
    yield from (f"requires {name}" for name, own in parameters.items() if own.default is own.empty)


def drop_ins(module_name):
    module = importlib.import_module(f"hipkv.compat.{module_name}")
    public = [name for name in vars(module) if not name.startswith("_")]
    for name in getattr(module, "__all__", public):
        value = getattr(module, name)
        if inspect.isfunction(value) and value.__module__ == module.__name__:
            yield name, value


def find_file(folders, relative):
    for folder in folders:
        if (folder / relative).exists():
            return folder / relative
    sys.exit(f"no wheel has {relative}")


def main(folders):
    problems, compared = [], 0
    for module, files in SOURCES.items():
        sources = [functions_in(find_file(folders, file)) for file in files]
        for name, ours in drop_ins(module):
            theirs = next((source[name] for source in sources if name in source), None)
            if theirs is not None:
                compared += 1
                problems += [f"{module}.{name} {each}" for each in differences(ours, theirs)]
            elif name not in WITHOUT_SOURCE.get(module, ()):
                problems.append(f"{module}.{name} is in none of {files}")
    if problems:
        sys.exit("\n".join(problems))
    print(f"note: {compared} signatures agree")


if __name__ == "__main__":
    main([Path(folder) for folder in sys.argv[1:]])
