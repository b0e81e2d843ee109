"""Leads SGLang down its path for gfx950 with AITER, with PyTorch for the fused projections."""

import functools
from types import SimpleNamespace

import torch
from sglang.kernels.ops.attention.dsa.hip_gfx950 import loader
from sglang.srt.layers.attention.dsa.gfx950_fused_indexer import Gfx950FusedIndexer
from sglang.srt.models.deepseek_common.attention_forward_methods import forward_mla_rocm as rocm
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

# The weights behind each fp8 tensor, since their rounding would hide the plug-in's errors.
_exact = {}


@functools.cache
def announce(kernel):
    print(f"stand-in: {kernel}", flush=True)


def norm_both(*arguments):
    return [
        torch.rms_norm(x.float(), weight.shape, weight.float(), epsilon).to(x.dtype)
        for x, weight, epsilon in (arguments[:3], arguments[3:])
    ]


def rotate(x, cosines, sines):
    pairs = torch.view_as_complex(x.float().unflatten(2, (-1, 2)).contiguous())
    turns = torch.complex(cosines.float(), sines.float())[:, None]
    return torch.view_as_real(pairs * turns).flatten(2)


def absorb_and_write(
    q, weights, scale, q_rope, latent, k_rope, rows, slots, positions, cosines, sines, **options
):
    announce("absorb and write")
    assert not options["is_neox"]
    angles = cosines[positions], sines[positions]
    new_rows = torch.cat([latent, rotate(k_rope, *angles)], 2).to(rows.dtype)
    rows.view(torch.uint8)[slots] = new_rows.view(torch.uint8)
    absorbed = (q @ _exact[weights.data_ptr()]).transpose(0, 1)
    query = torch.cat([absorbed, rotate(q_rope, *angles)], 2)
    return query.to(options["q_out_dtype"]), None, k_rope, None


def absorb(layer, q, is_capture_mode):
    return q.transpose(0, 1) @ _exact[layer.w_kc.data_ptr()]


def expand_values(layer, latent):
    return (latent.transpose(0, 1) @ layer.w_vc).transpose(0, 1).flatten(1)


def project_twice(first, first_weights, first_out, second, second_weights, second_out):
    announce("project twice")
    torch.mm(first, first_weights.T, out=first_out)
    torch.mm(second, second_weights.T, out=second_out)


def pass_fp8_codes(indexer):
    """Makes `wk` look like an fp8 projection, and gives the indexer codes before its input."""
    exact = indexer.wk.weight.data
    indexer.wk.weight.data, indexer.wk.weight_scale = exact.to(torch.float8_e4m3fn), exact[:, :4]

    def project_codes(x):
        assert isinstance(x, tuple), "the projection would have to quantise its input again"
        return x[0] @ exact.T, None

    def add_codes(indexer, arguments, keywords):
        return arguments, keywords | {"x": (keywords["x"], None, keywords["x"])}

    indexer.wk.forward = project_codes
    indexer.register_forward_pre_hook(add_codes, with_kwargs=True)


def load_as_on_gfx950(layer, *arguments, **options):
    if layer.w_kc.dtype == torch.float8_e4m3fn:
        return
    exact, layer.w_kc = layer.w_kc, layer.w_kc.to(torch.float8_e4m3fn)
    _exact[layer.w_kc.data_ptr()] = exact
    rope = layer.rotary_emb
    rope.cos_cache, rope.sin_cache = rope.cos_sin_cache.bfloat16().chunk(2, 1)
    if layer.indexer is not None:
        layer.indexer._gfx950_fused = Gfx950FusedIndexer(layer.indexer)
        layer.indexer.rotary_emb._dsa_fused_rope_2d = rope.cos_cache, rope.sin_cache
    if layer.layer_id == 0:
        pass_fp8_codes(layer.indexer)


def activate():
    rocm._use_aiter = rocm._use_aiter_gfx95 = True
    rocm.fused_qk_rmsnorm_bf16 = norm_both
    rocm.fused_fp8_bmm_rope_cat_and_cache_mla = absorb_and_write
    rocm.rocm_absorb_q_bmm, rocm.rocm_absorb_v_bmm = absorb, expand_values
    loader.modules = lambda: [SimpleNamespace(dual_gemv_bf16=project_twice)]
    forward = "sglang.srt.models.deepseek_v2.DeepseekV2AttentionMLA.forward"
    HookRegistry.register(forward, load_as_on_gfx950, HookType.BEFORE)
