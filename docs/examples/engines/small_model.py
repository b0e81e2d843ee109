"""Small random models with the real widths of rows, and what transformers makes of them."""

import copy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import deepseek_v41
import recorder
import torch
import transformers
from deepseek_v41 import as_mask
from safetensors.torch import save_file
from torch import Tensor

import hipkv

IS_GPU = hipkv.platform != "emulator"
DEVICE = "cuda" if IS_GPU else "cpu"
VOCABULARY, LAYERS, HEADS, TOP_LOGPROBS = 512, 2, 8, 20
YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}
# In GLM-5 the middle layer shares the first one's selection.
SPARSE_OPTIONS: dict[str, dict[str, Any]] = {
    "deepseek_v32": {"rope_parameters": YARN},
    "glm_moe_dsa": {
        "num_hidden_layers": 3,
        "index_topk_pattern": "FSF",
        "indexer_rope_interleave": True,
    },
    "glm5_next": {
        "layer_types": ["full_attention", "linear_attention", "full_attention"],
        "num_hidden_layers": 3,
        "linear_num_heads": 1,
        "index_kpool": 4,
        "index_kpool_compress": True,
        "index_kpool_always_select_tail": True,
        "pad_token_id": None,
        "mhc": True,
        "mla_use_nope": True,
        "indexer_rope_interleave": True,
    },
    "deepseek_v4": {
        "layer_types": [
            "compressed_sparse_attention",
            "heavily_compressed_attention",
            "sliding_attention",
        ],
        "num_hidden_layers": 3,
        "num_key_value_heads": 1,
        "o_groups": 2,
        "o_lora_rank": 256,
        "mlp_layer_types": ["moe"] * 3,
        "n_routed_experts": 8,
        "topk_method": "noaux_tc",
        "rope_parameters": {**YARN, "factor": 4.0},
        "max_position_embeddings": 4 * 4096,
    },
    "deepseek_v41": deepseek_v41.OPTIONS,
}
DENSE_OPTIONS: dict[str, dict[str, Any]] = {
    "deepseek_v3": {"rope_parameters": YARN, "max_position_embeddings": 40 * 4096},
    # The engines build neither this model nor its draft layer without experts.
    "glm4_moe_lite": {
        "first_k_dense_replace": 0,
        "mlp_layer_types": ["sparse"] * LAYERS,
        "moe_intermediate_size": 256,
        "n_routed_experts": 8,
        "topk_method": "noaux_tc",
    },
}
OWN_OPTIONS = SPARSE_OPTIONS | DENSE_OPTIONS
# Checkpoints name these differently from transformers' modules.
CHECKPOINT_NAMES = {"attn_hc.": "hc_attn_", "ffn_hc.": "hc_ffn_", "forget_gate.": ""}
V4_NAMES = {  # in this order
    "model.": "",
    "embed_tokens": "embed",
    "lm_head": "head",
    "hc_head.hc_": "hc_head_",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attn",
    "compressor.indexer": "indexer.compressor",
    "compressor.q_b_proj": "wq_b",
    "compressor.scorer.": "",
    "compressor.kv_norm": "compressor.norm",
    "compressor.gate_proj": "compressor.wgate",
    "position_bias": "ape",
    "sinks": "attn_sink",
    "q_a_norm": "q_norm",
    "kv_proj": "wkv",
    **{f"{part}_proj": f"w{part}" for part in ("q_a", "q_b", "o_a", "o_b")},
    "mlp": "ffn",
    "e_score_correction_bias": "bias",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


class Glm5NextForCausalLM(torch.nn.Module):
    """transformers has this model only together with its vision tower."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config, self.model = config, transformers.Glm5NextTextModel(config)
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)


def tokens_of_a_key(model_type: str) -> int:
    """Where transformers counts keys, and not their tokens."""
    return {"deepseek_v4": 4, "deepseek_v41": 2}.get(model_type, 1)


def build_model(model_type: str, k: int, **sizes: int) -> Any:
    options = {
        "vocab_size": VOCABULARY,
        "hidden_size": 512,
        "intermediate_size": 256,
        "q_lora_rank": 128,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS,
        "first_k_dense_replace": 4,  # so that no layer has experts
        "moe_layer_freq": 1,
        "num_nextn_predict_layers": 1,
        "dtype": "bfloat16",
    }
    if model_type in SPARSE_OPTIONS:
        options |= {"index_n_heads": 32, "index_share_for_mtp_iteration": True}
        options["index_topk"] = k // tokens_of_a_key(model_type)
    options |= OWN_OPTIONS[model_type] | sizes
    model: Any
    if model_type == "deepseek_v41":  # its candidate blocks hold twice the keys that a row chooses
        options["candidate_topk_blocks"] = k // deepseek_v41.BLOCK_SIZE
        model = deepseek_v41.DeepseekV41ForCausalLM(options)
    elif model_type == "glm5_next":
        model = Glm5NextForCausalLM(transformers.Glm5NextTextConfig(**options))
    else:
        config = transformers.AutoConfig.for_model(model_type, **options)
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.normal_("bias" not in name, 0.1)
        else:
            weight.normal_(0, 1 if "embed" in name else weight.shape[1] ** -0.5)
        if "experts.down_proj" in name:  # so that no rounding in a router can change a result
            weight.zero_()
        if "q_b_proj" in name and model_type == "glm4_moe_lite":
            weight *= 2.5  # almost even attention would hide errors. V3 has YaRN's factor.
        if "position_bias" in name:
            weight.normal_()
        if name.endswith("compressor.kv_norm.weight"):
            weight *= 3  # or one wrong row among a window's would not show
        weight.copy_(weight.bfloat16())
    # Linear attention is not hipkv's business. It is here because its state sets the page size.
    for layer in model.model.layers:
        if getattr(layer, "block_type", None) == "linear_attention":
            layer.self_attn.o_proj.weight.zero_()
    return model


def _add_draft_layer(config: Any, weights: dict[str, Tensor]) -> str:
    """transformers has none, so this one copies the first layer's weights. Returns its prefix."""
    first, draft = "model.layers.0.", f"model.layers.{config.num_hidden_layers}."
    copied = [name for name in weights if name.startswith(first) and "_hc." not in name]
    weights |= {name.replace(first, draft): weights[name] for name in copied}
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        weights[f"{draft}{norm}.weight"] = torch.ones(config.hidden_size)
    weights[f"{draft}eh_proj.weight"] = torch.eye(config.hidden_size, 2 * config.hidden_size)
    weights[f"{draft}embed_tokens.weight"] = weights["model.embed_tokens.weight"]
    weights[f"{draft}shared_head.head.weight"] = weights["lm_head.weight"]
    return draft


def _v4_draft_layer(config: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Likewise from the last layer, since a draft layer has only a window."""
    last, width = f"layers.{config.num_hidden_layers - 1}.", config.hidden_size
    draft = {n.removeprefix(last): w for n, w in weights.items() if n.startswith(last)}
    draft |= {n: w for n, w in weights.items() if n.startswith(("hc_head", "head.", "norm."))}
    draft |= {f"{norm}.weight": torch.ones(width) for norm in ("enorm", "hnorm")}
    draft |= {"e_proj.weight": torch.eye(width), "h_proj.weight": torch.zeros(width, width)}
    draft["emb.tok_emb.weight"] = weights["embed.weight"]
    return {f"mtp.0.{name}": weight for name, weight in draft.items()}


def _renamed(weights: dict[str, Tensor], names: dict[str, str]) -> dict[str, Tensor]:
    for ours, theirs in names.items():
        weights = {name.replace(ours, theirs): weight for name, weight in weights.items()}
    return weights


def save_model(model: Any, folder: Path) -> None:
    if isinstance(model, deepseek_v41.DeepseekV41ForCausalLM):
        model.save(folder)
        return
    config, weights = copy.copy(model.config), dict(model.state_dict())
    if config.model_type != "deepseek_v4":
        draft = _add_draft_layer(config, weights)
    weights = _renamed(weights, CHECKPOINT_NAMES)
    for name in [name for name in weights if ".conv1d." in name]:
        for part, weight in zip("qkv", weights.pop(name).chunk(3), strict=True):
            weights[name.replace("conv1d", f"{part}_conv1d")] = weight
    for name in [name for name in weights if name.endswith(".experts.down_proj")]:
        experts = name.removesuffix("down_proj")
        parts = *weights.pop(f"{experts}gate_up_proj").chunk(2, 1), weights.pop(name)
        for part, stack in zip(("gate", "up", "down"), parts, strict=True):
            weights |= {f"{experts}{i}.{part}_proj.weight": each for i, each in enumerate(stack)}
    if config.model_type == "deepseek_v4":
        weights = _renamed(weights, V4_NAMES)
        weights |= _v4_draft_layer(config, weights)
        # As it is published, which SGLang needs. The last is the draft layer's.
        config.compress_ratios = [*(config.compress_rates.get(t, 0) for t in config.layer_types), 0]
        config.rope_parameters = config.rope_parameters["compress"] | {
            "rope_theta": config.rope_theta
        }
    if isinstance(model, Glm5NextForCausalLM):  # as it is published, but for the vision tower
        del weights[f"{draft}shared_head.head.weight"]
        weights = {n.replace("model.", "model.language_model."): w for n, w in weights.items()}
        config = transformers.Glm5NextConfig(text_config=config.to_dict(), dtype=config.dtype)
        config.architectures, config.language_only = ["Glm5NextForConditionalGeneration"], True
    else:
        config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    save_file({n: w.bfloat16().clone() for n, w in weights.items()}, folder / "model.safetensors")


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[dict[int, float]]  # of the likeliest tokens at each step


class Choices(NamedTuple):
    """Every row that one of the engine's layers has seen, of any request and in any order."""

    positions: Tensor
    inputs: Tensor  # the first elements of the layer's input, by which a row is recognised
    tokens: Tensor  # the positions of its keys, and -1
    replayed: Tensor  # for each rank, how many of its rows went through a graph


class Reference(NamedTuple):
    logprobs: Tensor
    # For each indexer and each row past k, the share of the engine's keys that this run chose too.
    agreement: list[Tensor]


def _nearest_rows(choices: Choices, inputs: Tensor, count: int) -> Any:
    """Of the rows at each position, those whose inputs are nearest to this run's, and how near."""
    distances = torch.cdist(inputs[:, : choices.inputs.shape[1]].float(), choices.inputs.float())
    rows = torch.arange(len(inputs), device=inputs.device)
    is_there = (choices.positions == rows[:, None]) & distances.isfinite()
    assert is_there.any(1).all(), "the engine never saw one of the positions"
    return distances.where(is_there, torch.inf).topk(count, largest=False)


def _engines_input(choices: Choices, indexer: Any, arguments: Any) -> tuple[Any, ...]:
    """Noise from earlier layers would change so many fp4 codes that 4% of the keys would differ."""
    inputs, *rest = arguments
    nearest = _nearest_rows(choices, inputs[0], 1).indices
    return choices.inputs[nearest.T].to(inputs.dtype), *rest


def _engines_rows(choices: Choices, inputs: Tensor, wanted: Tensor) -> Tensor:
    """The keys of the nearest rows.

    Two requests may have the same token there. Only their keys tell them apart in the first layer.
    """
    distances, nearest = _nearest_rows(choices, inputs, 4)
    rows = torch.arange(len(inputs), device=inputs.device)
    is_same = distances.isfinite() & (
        choices.inputs[nearest] == choices.inputs[nearest[:, :1]]
    ).all(2)
    overlaps = [(wanted & as_mask(choices.tokens[each], len(rows))).sum(1) for each in nearest.T]
    return choices.tokens[nearest[rows, torch.stack(overlaps, 1).where(is_same, -1).argmax(1)]]


def run_transformers(model: Any, tokens: list[int], choices: dict[int, Choices]) -> Reference:
    """A sparse model attends to the keys that the engine chose.

    A random indexer knows nothing of the attention, so swapping two keys that score almost alike
    would change the result far more than rounding does. The choice is therefore checked apart.
    """
    length, agreement = len(tokens), []
    k = getattr(model.config, "index_topk", 0) * tokens_of_a_key(model.config.model_type)

    def substitute(layer: int, indexer: Any, arguments: Any, keywords: Any, own: Tensor) -> Tensor:
        inputs = arguments[0] if arguments else keywords["hidden_states"]
        positions = torch.arange(length, device=own.device)[:, None]
        wanted = as_mask(own[0].where(own[0] <= positions, -1), length)
        theirs = _engines_rows(choices[layer], inputs[0], wanted)
        both = wanted & as_mask(theirs, length)
        agreement.append((both.sum(1) / wanted.sum(1))[k:])
        return theirs.where(theirs >= 0, theirs[:, :1])[None]  # a key twice is the same mask

    hooks = [
        module.register_forward_hook(partial(substitute, notes), with_kwargs=True)
        for index, layer in enumerate(model.model.layers)
        for name, module in layer.named_modules()
        for suffix, notes in ((".indexer", index), (".candidates", recorder.CANDIDATES))
        if name.endswith(suffix)
    ]
    if getattr(model.config, "has_fp4_keys", False):
        for index in model.config.index_source_layer_ids:
            indexer = model.model.layers[index].attn.indexer
            hooks += [indexer.register_forward_pre_hook(partial(_engines_input, choices[index]))]
    ids = torch.tensor([tokens], device=model.lm_head.weight.device)
    logits = model.lm_head(model.model(ids, use_cache=False).last_hidden_state[0])
    for hook in hooks:
        hook.remove()
    return Reference(logits.float().log_softmax(-1).cpu(), agreement)
