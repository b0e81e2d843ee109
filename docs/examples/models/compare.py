"""Runs a model's attention layers on hipkv and in transformers 5.17, and compares each layer.

    python docs/examples/models/compare.py deepseek_v32     # or glm_moe_dsa, or glm5_next

The weights are seeded, so nothing is downloaded. The emulator needs --small.
"""

import argparse
import copy
from typing import Any, NamedTuple

import torch
import transformers
from paged_layer import PAGE_SIZE, PagedLayer, Step, make_step
from torch import Tensor
from torch.nn.functional import pad, rms_norm
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek
from transformers.models.glm5_next import modeling_glm5_next as glm5_next
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as glm

import hipkv

LAYERS, DECODE_STEPS, WORST_RATIO = 3, 8, 1.5
YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}

# The attention, its RoPE and the configuration, whose defaults are the real dimensions.
MODELS: dict[str, tuple[Any, Any, Any]] = {
    "deepseek_v32": (
        deepseek.DeepseekV32Attention,
        deepseek.DeepseekV32RotaryEmbedding,
        transformers.DeepseekV32Config(rope_parameters=YARN),
    ),
    "glm_moe_dsa": (
        glm.GlmMoeDsaAttention,
        glm.GlmMoeDsaRotaryEmbedding,
        transformers.GlmMoeDsaConfig(num_hidden_layers=LAYERS, index_topk_pattern="FSF"),
    ),
    "glm5_next": (
        glm5_next.Glm5NextTextAttention,
        None,
        transformers.Glm5NextTextConfig(index_kpool=4, layer_types=["full_attention"] * 45),
    ),
}
SMALL = {"hidden_size": 256, "q_lora_rank": 64, "index_n_heads": 16, "index_topk": 16}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 4}


class Layer(NamedTuple):
    module: Any
    rotary: Any  # None without RoPE


class Run(NamedTuple):
    """Of all steps' rows, one step after the other."""

    out: Tensor
    tokens: Tensor  # that each row attended to, and -1


class Batch:
    """Requests with shuffled pages. Prompts arrive in chunks, and then all requests decode."""

    def __init__(self, prompts: list[int], chunk: int) -> None:
        self.requests, self.longest = len(prompts), max(prompts) + DECODE_STEPS
        self.pages = torch.randperm(self.requests * (self.longest // PAGE_SIZE + 1))
        starts = range(0, max(prompts), chunk)
        counts = [[min(max(prompt - start, 0), chunk) for prompt in prompts] for start in starts]
        counts += [[1] * self.requests] * DECODE_STEPS
        table, seq_lens = self.pages.view(self.requests, -1), torch.tensor(counts).cumsum(0)
        self.steps: list[Step] = [make_step(table, *s) for s in zip(seq_lens, counts, strict=True)]

        self.positions = torch.cat([step.positions for step in self.steps])
        rows = torch.arange(len(self.positions))
        self.step_rows = rows.split([sum(step) for step in counts])
        pieces = rows.split([count for step in counts for count in step])
        self.request_rows = [pieces[r :: self.requests] for r in range(self.requests)]
        self.phases = {"prefill": rows < sum(prompts), "decode": rows >= sum(prompts)}


def seeded(module: Any) -> Any:
    """Weights that keep activations near 1, and that bf16 holds exactly."""
    for name, weight in module.named_parameters():
        if weight.dim() == 1:
            weight.normal_("bias" not in name, 0.1)
        else:
            weight.normal_(0, 1 if name.endswith("_ape") else weight.shape[1] ** -0.5)
    return module.bfloat16().eval()


def run_hipkv(layer: Layer, batch: Batch, x: Tensor, tokens: Tensor | None) -> Run:
    cos_sin = None
    if layer.rotary:
        cos, sin = layer.rotary(x.float(), torch.arange(batch.longest)[None])
        cos_sin = torch.cat([cos[0, :, :32], sin[0, :, :32]], dim=1)
    paged = PagedLayer(layer.module, cos_sin, len(batch.pages), batch.requests)
    results = [
        paged(x[rows], step, None if tokens is None else tokens[rows])
        for step, rows in zip(batch.steps, batch.step_rows, strict=True)
    ]
    return Run(*map(torch.cat, zip(*results, strict=True)))


def run_transformers(layer: Layer, batch: Batch, x: Tensor, tokens: Tensor | None) -> Run:
    """The same steps, a request at a time. Given `tokens` take the place of the indexer's."""
    module = copy.deepcopy(layer.module).to(x.dtype)
    config, indexer = module.config, module.indexer
    width = config.index_topk + getattr(config, "index_kpool", 1) - 1
    run = Run(torch.empty_like(x), torch.full((len(x), width), -1, dtype=torch.int32))

    def choose(*args: Any, **kwargs: Any) -> Tensor:
        chosen = indexer(*args, **kwargs)[0] if tokens is None else tokens[rows]
        # A short row lists later tokens too, and leaves them to the causal mask.
        chosen = chosen.masked_fill(chosen > positions.T, -1)
        run.tokens[rows] = pad(chosen, (0, width - chosen.shape[1]), value=-1)
        return chosen.where(chosen >= 0, chosen.amax(1, keepdim=True))[None]

    del module.indexer
    module.indexer = choose
    for pieces in batch.request_rows:
        cache = transformers.DynamicCache(config=config)
        for rows in filter(len, pieces):
            positions = batch.positions[None, rows]
            inputs = {"attention_mask": torch.ones_like(positions, dtype=torch.bool)}
            if layer.rotary:
                is_earlier = torch.arange(int(positions.max()) + 1) <= positions.T
                inputs["attention_mask"] = is_earlier[None, None]
                inputs["position_embeddings"] = layer.rotary(x, positions)
            run.out[rows] = module(x[None, rows], past_key_values=cache, **inputs)[0][0]
    return run


def error(run: Run, exact: Run, rows: Tensor) -> float:
    """The RMS of the rows' relative errors. Rows with few keys are larger, but count no more."""
    errors = (run.out[rows] - exact.out[rows]).norm(dim=1) / exact.out[rows].norm(dim=1)
    return float(errors.square().mean().sqrt())


def agreement(run: Run, exact: Run, rows: Tensor) -> float:
    """The tokens that both runs chose, as a share of those of the run that chose more."""
    ours, theirs = run.tokens[rows].sort().values, exact.tokens[rows]
    nearest = ours.gather(1, torch.searchsorted(ours, theirs).clamp(max=ours.shape[1] - 1))
    shared = ((nearest == theirs) & (theirs >= 0)).sum()
    return float(shared / max((ours >= 0).sum(), (theirs >= 0).sum()))


def compare(model: str, is_small: bool) -> float:
    """Prints a table, and returns the worst ratio of our error to that of transformers' bf16."""
    attention, rope, config = MODELS[model]
    config.update({"_attn_implementation": "sdpa", **(SMALL if is_small else {})})
    batch = Batch([70, 13, 2], 37) if is_small else Batch([8190, 3001, 2045, 77], 1023)
    has_choice = batch.positions >= config.index_topk + getattr(config, "index_kpool", 1) - 1
    stream = torch.randn(len(batch.positions), config.hidden_size)
    ratios = []
    exact_tokens = their_tokens = our_tokens = None

    print(f"{model} on {hipkv.device_info().name}; errors and agreement are against fp32")
    print("                  error, same tokens        tokens that agree   error, own tokens")
    print("layer phase       bf16   hipkv   ratio      bf16     hipkv      bf16     hipkv")
    for index in range(LAYERS):
        layer = Layer(seeded(attention(config, index)), rope and rope(config))
        x = rms_norm(stream, stream.shape[1:]).bfloat16()
        if layer.module.indexer is not None:  # else it shares the tokens of the layer before
            exact_tokens = their_tokens = our_tokens = None
        _, exact_tokens = exact = run_transformers(layer, batch, x.float(), exact_tokens)
        _, their_tokens = theirs = run_transformers(layer, batch, x, their_tokens)
        _, our_tokens = ours = run_hipkv(layer, batch, x, our_tokens)
        guided = [run(layer, batch, x, exact_tokens) for run in (run_transformers, run_hipkv)]
        stream += exact.out

        for phase, rows in batch.phases.items():
            their_error, our_error = (error(run, exact, rows) for run in guided)
            ratios.append(our_error / their_error)
            print(
                f"{index:<5} {phase:<7} {their_error:8.3%}{our_error:8.3%}{ratios[-1]:8.2f}",
                *(f"{agreement(run, exact, rows & has_choice):9.2%}" for run in (theirs, ours)),
                *(f"{error(run, exact, rows):9.2%}" for run in (theirs, ours)),
            )
    return float(torch.tensor(ratios).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--small", action="store_true", help="few heads and tokens")
    arguments = parser.parse_args()
    torch.set_default_device("cpu" if hipkv.platform == "emulator" else "cuda")
    torch.set_grad_enabled(False)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would compile a kernel for each length
    for model in arguments.models:
        torch.manual_seed(0)
        if not compare(model, arguments.small) <= WORST_RATIO:
            raise SystemExit(f"{model}: our error is over {WORST_RATIO} times that of bf16")


if __name__ == "__main__":
    main()
