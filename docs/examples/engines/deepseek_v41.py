"""DeepSeek-V4.1 in plain PyTorch, since transformers lacks it: one whole sequence, and no caches.

The modules have the checkpoint's names. There are no n-gram embeddings, and the experts add zero.
"""

import json
import math
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.functional import pad, rms_norm

WIDTH, KEY_WIDTH, ROPE_WIDTH, STREAMS, EPSILON, BLOCK_SIZE = 512, 128, 64, 4, 1e-20, 8
# One layer of each kind among the model's 40.
OPTIONS = {
    "num_hidden_layers": 6,
    "compress_ratios": [0, 2, 2, 1, 1, 1],
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3, 4],
    "candidate_source_layer_id": 3,
    "candidate_block_size": BLOCK_SIZE,
    "head_dim": WIDTH,
    "index_head_dim": KEY_WIDTH,
    "qk_rope_head_dim": ROPE_WIDTH,
    "num_key_value_heads": 1,
    "sliding_window": 128,
    "o_groups": 2,
    "o_lora_rank": 256,
    "rms_norm_eps": EPSILON,
    "rope_theta": 10000.0,
    "compress_rope_theta": 160000.0,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    "max_position_embeddings": 4 * 4096,
    "hc_mult": STREAMS,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "hidden_act": "silu",
    "moe_intermediate_size": 256,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "scoring_func": "sqrtsoftplus",
    "swiglu_limit": 10.0,
    "topk_method": "noaux_tc",
}


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def frequencies(config: Any, ratio: int) -> Tensor:
    pairs = torch.arange(ROPE_WIDTH // 2, dtype=torch.float32)
    theta, yarn = config.compress_rope_theta if ratio else config.rope_theta, config.rope_scaling
    plain: Tensor = theta ** (-pairs / len(pairs))
    if not ratio:
        return plain
    fast, slow = (
        len(pairs) * math.log(yarn["original_max_position_embeddings"] / (math.tau * turns), theta)
        for turns in (yarn["beta_fast"], yarn["beta_slow"])
    )
    ramp = (pairs - math.floor(fast)) / (math.ceil(slow) - math.floor(fast))
    return plain.lerp(plain / yarn["factor"], ramp.clamp(0, 1))


def rotate(rows: Tensor, angles: Tensor) -> Tensor:
    """Turns adjacent pairs of the last elements. `rows` is [..., tokens, width]."""
    x, y = rows[..., -ROPE_WIDTH::2], rows[..., 1 - ROPE_WIDTH :: 2]
    cos, sin = angles.cos(), angles.sin()
    turned = torch.stack([x * cos - y * sin, y * cos + x * sin], -1).flatten(-2)
    return torch.cat([rows[..., :-ROPE_WIDTH], turned.to(rows.dtype)], -1)


def in_bf16(rows: Tensor) -> Tensor:
    return rows.bfloat16().to(rows.dtype)


def in_fp4(rows: Tensor, group: int) -> Tensor:
    """Groups of 32 have a power of two as their scale, and groups of 16 an e4m3 number."""
    groups = rows.bfloat16().float().unflatten(-1, (-1, group))
    scales = groups.abs().amax(-1, keepdim=True) / 6
    if group == 32:
        scales = scales.clamp(min=2.0**-126).log2().ceil().exp2()
    else:
        scales = scales.clamp(2.0**-9, 448).to(torch.float8_e4m3fn).float()
    codes = (groups / scales).clamp(-6, 6)
    spacing = codes.abs().clamp(1, 4).log2().floor().exp2() / 2
    return ((codes / spacing).round() * spacing * scales).flatten(-2).to(rows.dtype)


def as_mask(indices: Tensor, length: int) -> Tensor:
    """An index outside the length is padding."""
    mask = torch.zeros(len(indices), length + 1, dtype=torch.bool, device=indices.device)
    mask.scatter_(1, indices.long().where((indices >= 0) & (indices < length), length), True)
    return mask[:, :-1]


def best(scores: Tensor, k: int) -> Tensor:
    """[1, rows, k], as transformers' indexers give it."""
    top = pad(scores, (0, k), value=-torch.inf).topk(k)
    return top.indices.where(top.values > -torch.inf, -1)[None]


class Compressor(nn.Module):
    def __init__(self, config: Any, ratio: int) -> None:
        super().__init__()
        self.ratio, self.norm = ratio, nn.RMSNorm(WIDTH, EPSILON)
        self.wkv = linear(config.hidden_size, WIDTH)
        if ratio > 1:
            self.wgate = linear(config.hidden_size, WIDTH)

    def forward(self, x: Tensor) -> Any:
        groups = x[: len(x) // self.ratio * self.ratio].unflatten(0, (-1, self.ratio))
        shares = self.wgate(groups).softmax(1) if self.ratio > 1 else 1
        return self.norm((self.wkv(groups) * shares).sum(1))


class Candidates(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, x: Tensor, scores: Tensor) -> Tensor:
        """`x` is for the check, which knows a row by its input."""
        padded = pad(scores, (0, -scores.shape[1] % BLOCK_SIZE), value=-torch.inf)
        last = ((scores > -torch.inf).sum(1, keepdim=True) - 1) // BLOCK_SIZE
        maxima = padded.unflatten(1, (-1, BLOCK_SIZE)).amax(2)
        return best(maxima.scatter(1, last, torch.inf), self.count)


class Indexer(nn.Module):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        self.wq_b = linear(config.q_lora_rank, config.index_n_heads * KEY_WIDTH)
        self.weights_proj = linear(config.hidden_size, config.index_n_heads)
        if layer in config.kv_source_layer_ids:
            self.wk, self.k_norm = linear(WIDTH, KEY_WIDTH), nn.RMSNorm(KEY_WIDTH, EPSILON)
        if layer == config.candidate_source_layer_id:
            self.candidates = Candidates(config.candidate_topk_blocks)

    def forward(self, x: Tensor, attention: Any, angles: Tensor, shared: Any) -> Tensor:
        """This rounds where a bf16 model does, since a last bit can change a code of fp4."""
        config, ratio = self.config, attention.ratio
        if attention.compressor is not None:
            keys = in_bf16(self.k_norm(in_bf16(self.wk(in_bf16(attention.compressor(x[0]))))))
            shared.keys = rotate(keys, angles[::ratio][: len(keys)])
        query = in_bf16(self.wq_b(in_bf16(attention.q_norm(in_bf16(attention.wq_a(x[0]))))))
        query, keys = rotate(query.unflatten(1, (-1, KEY_WIDTH)), angles[:, None]), shared.keys
        if config.has_fp4_keys:
            query, keys = in_fp4(query, 32), in_fp4(keys, 32)
        scores = torch.einsum("thn,th->tn", (query @ keys.T).relu(), self.weights_proj(x[0]))
        columns = torch.arange(len(keys), device=x.device)
        counts = torch.arange(1, len(query) + 1, device=x.device)[:, None] // ratio
        scores = scores.where(columns < counts, -torch.inf)
        if self.layer == config.candidate_source_layer_id:
            shared.blocks = self.candidates(x, scores)[0]
        elif self.layer > config.candidate_source_layer_id:
            is_listed = as_mask(shared.blocks, len(keys))[:, columns // BLOCK_SIZE]
            # An engine need not list the blocks while all of them are candidates.
            is_listed |= counts <= config.candidate_topk_blocks * BLOCK_SIZE
            scores = scores.where(is_listed, -torch.inf)
        return best(scores, config.index_topk)


class Attention(nn.Module):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        self.config, self.ratio = config, config.compress_ratios[layer]
        hidden, heads, rank = config.hidden_size, config.num_attention_heads, config.q_lora_rank
        self.wq_a, self.q_norm = linear(hidden, rank), nn.RMSNorm(rank, EPSILON)
        self.wq_b, self.attn_sink = linear(rank, heads * WIDTH), nn.Parameter(torch.empty(heads))
        self.wkv, self.kv_norm = linear(hidden, WIDTH), nn.RMSNorm(WIDTH, EPSILON)
        self.wo_a = linear(heads * WIDTH // config.o_groups, config.o_groups * config.o_lora_rank)
        self.wo_b = linear(config.o_groups * config.o_lora_rank, hidden)
        writes, chooses = config.kv_source_layer_ids, config.index_source_layer_ids
        self.compressor = Compressor(config, self.ratio) if layer in writes else None
        self.indexer: Any = Indexer(config, layer) if layer in chooses else None

    def forward(self, x: Tensor, shared: Any) -> Any:
        """`shared` has what the latest layers that wrote and chose have left."""
        config, positions = self.config, torch.arange(len(x), device=x.device)
        angles = positions[:, None] * frequencies(config, self.ratio).to(x.device)
        if self.compressor is not None:
            rows = self.compressor(x)
            rows = rotate(rows, angles[:: self.ratio][: len(rows)])
            shared.rows = in_fp4(rows, 16) if config.has_fp4_rows else rows
        if self.indexer is not None:
            shared.chosen = self.indexer(x[None], self, angles, shared)[0]

        rows, ages = rotate(self.kv_norm(self.wkv(x)), angles), positions[:, None] - positions
        is_seen = (ages >= 0) & (ages < config.sliding_window)
        if self.ratio:
            rows = torch.cat([rows, shared.rows])
            is_seen = torch.cat([is_seen, as_mask(shared.chosen, len(shared.rows))], 1)
        q = self.wq_b(self.q_norm(self.wq_a(x))).unflatten(1, (-1, WIDTH))
        q = rotate(q.transpose(0, 1), angles)
        logits = (q @ rows.T * WIDTH**-0.5).where(is_seen, -torch.inf)
        sinks = self.attn_sink[:, None, None].expand(-1, len(x), 1)
        out = rotate(torch.cat([logits, sinks], 2).softmax(2)[..., :-1] @ rows, -angles)
        groups = out.transpose(0, 1).reshape(len(x), config.o_groups, -1)
        weight = self.wo_a.weight.unflatten(0, (config.o_groups, -1))
        return self.wo_b(torch.einsum("tgi,goi->tgo", groups, weight).flatten(1))


class Layer(nn.Module):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        self.config, self.attn, hidden = config, Attention(config, layer), config.hidden_size
        self.attn_norm, self.ffn_norm = nn.RMSNorm(hidden, EPSILON), nn.RMSNorm(hidden, EPSILON)
        gates = (2 + STREAMS) * STREAMS
        for part in ("attn", "ffn"):
            for name, shape in {"fn": (gates, STREAMS * hidden), "base": gates, "scale": 3}.items():
                self.register_parameter(f"hc_{part}_{name}", nn.Parameter(torch.empty(shape)))

    def connect(self, part: str, streams: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        """Adds a part's output to the streams. Also returns the next part's shares of them."""
        weight, base, scale = (getattr(self, f"hc_{part}_{n}") for n in ("fn", "base", "scale"))
        sizes, epsilon = [STREAMS, STREAMS, STREAMS**2], self.config.hc_eps
        logits = rms_norm(streams.flatten(1), weight.shape[1:], None, EPSILON) @ weight.T
        shares, gains, mix = (
            each * factor + bias
            for each, factor, bias in zip(
                logits.split(sizes, 1), scale, base.split(sizes), strict=True
            )
        )
        mix = mix.unflatten(1, (STREAMS, STREAMS)).softmax(2) + epsilon
        for axis in ([1, 2] * self.config.hc_sinkhorn_iters)[:-1]:
            mix = mix / (mix.sum(axis, keepdim=True) + epsilon)
        streams = mix.mT @ streams + 2 * gains.sigmoid()[..., None] * out[:, None]
        return streams, shares.sigmoid()[..., None] + epsilon


class Model(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.embed = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers: Any = nn.ModuleList(Layer(config, i) for i in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, EPSILON)

    def forward(self, ids: Tensor, use_cache: bool) -> Any:
        x, shared = self.embed(ids[0]), SimpleNamespace()
        streams = x[:, None].expand(-1, STREAMS, -1)
        for layer in self.layers:
            streams, _ = layer.connect("attn", streams, layer.attn(layer.attn_norm(x), shared))
            streams, shares = layer.connect("ffn", streams, torch.zeros_like(x))
            x = (shares * streams).sum(1)
        return SimpleNamespace(last_hidden_state=self.norm(x)[None])


class DeepseekV41ForCausalLM(nn.Module):
    """Rounding to fp4 is part of this model, so set the two flags to what the engine stores."""

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__()
        self.options, flags = options, {"has_fp4_keys": False, "has_fp4_rows": False}
        self.config = SimpleNamespace(model_type="deepseek_v41", **options, **flags)
        self.model = Model(self.config)
        self.lm_head = linear(self.config.hidden_size, self.config.vocab_size)

    def save(self, folder: Path) -> None:
        config, weights = (
            self.config,
            {**self.model.state_dict(), "head.weight": self.lm_head.weight},
        )
        count, inner = config.n_routed_experts, config.moe_intermediate_size
        hidden = config.hidden_size
        experts = {"gate.weight": torch.eye(count, hidden), "gate.bias": torch.zeros(count)}
        for expert in ("shared_experts", *(f"experts.{i}" for i in range(count))):
            experts |= {f"{expert}.{w}.weight": torch.eye(inner, hidden) for w in ("w1", "w3")}
            experts[f"{expert}.w2.weight"] = torch.zeros(hidden, inner)
        for layer in range(config.num_hidden_layers):
            weights |= {f"layers.{layer}.ffn.{name}": each for name, each in experts.items()}
        weights |= {f"image_{mark}": torch.zeros(hidden) for mark in ("start", "end", "newline")}
        weights = {name: weight.bfloat16().clone() for name, weight in weights.items()}
        save_file(weights, folder / "model.safetensors")
        described = {"model_type": config.model_type, "architectures": [type(self).__name__]}
        described |= {"dtype": config.dtype, "text_config": self.options}
        (folder / "config.json").write_text(json.dumps(described))
