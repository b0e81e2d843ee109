"""What the attention layers of DeepSeek-V4 and V4.1 have in common."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm import envs
from vllm.platforms import current_platform

import hipkv
from hipkv import Cache, IndexerKeys, Keys, QuantizedQuery, Rotation

from .._common import attention_bytes, scratch, write_window
from .caches import device_fp8, mla_cache
from .deepseek_v4_backend import WindowBackend
from .layer import slots_of, step_of

# The emulator is an AMD chip, so it gets AMD's model too.
IS_AMD = not current_platform.is_cuda()

if TYPE_CHECKING:
    _Base: Any
else:
    _Base = object


def cache_step(cache_name: str) -> Any:
    """A CacheStep, which has the lists of that kind of cache."""
    return step_of(cache_name)


def window_cache(layer: Any) -> Cache:
    return Cache(layer.kv_cache, "deepseek_v4", device_fp8())


def compressed_cache(layer: Any) -> Cache:
    """vLLM's compressor writes OCP codes on every GPU."""
    return Cache(layer.kv_cache, "deepseek_v4", "fp8_e4m3")


class WindowedLayer(_Base):
    """Goes before vLLM's attention class among a layer's bases."""

    swa_backend_cls = WindowBackend

    def __init__(self, vllm_config: Any, **options: Any) -> None:
        super().__init__(vllm_config, **options)
        self.is_batch_invariant = envs.VLLM_BATCH_INVARIANT
        if IS_AMD:  # its projections overlap only within its own forward pass
            self.aux_stream_list = None

    @classmethod
    def get_padded_num_q_heads(cls, num_heads: int) -> int:
        return num_heads

    @property
    def window(self) -> Cache:
        return mla_cache(self.swa_cache_layer, window_cache)

    def reserve_slots(self, k: int) -> None:
        rows, device = self.max_num_batched_tokens, self.attn_sink.device
        self.slots = scratch.reserve("slots", rows * k, torch.int32, device).view(rows, k)

    def reserve_workspace(self, compressed_keys: int, selecting: int) -> None:
        rows, keys = self.max_num_batched_tokens, self.window_size + compressed_keys
        widths = self.nope_head_dim, self.rope_head_dim
        attending = attention_bytes(rows, self.n_local_heads, keys, *widths)
        scratch.reserve_workspace(max(selecting, attending), self.attn_sink.device)

    def rotation(self, positions: Tensor) -> Rotation:
        return Rotation("adjacent", positions, self.rotary_emb.cos_sin_cache, turns_last=True)

    def prepare(
        self, latents: Tensor, positions: Tensor, query_epsilon: float | None
    ) -> tuple[Tensor, Tensor | None]:
        """Writes the window. Returns attention's rotated query, and the indexer's raw one."""
        q_latent, q_scale, row = self._split_qkv_and_norm(latents)
        q = self._wq_b_proj(q_latent, q_scale).view(-1, self.n_local_heads, self.head_dim)
        if cache_step(name := self.swa_cache_layer.prefix) is not None:
            slots = slots_of(name)[: len(q)]
            write_window(self.window, slots, row, q, self.rotation(positions), query_epsilon)
        if (indexer := self.indexer) is None:
            return q, None
        return q, indexer._wq_b_proj(q_latent, q_scale).view(-1, indexer.n_head, indexer.head_dim)

    def quantize(
        self, query: Tensor, weights: Tensor, positions: Tensor, **options: Any
    ) -> QuantizedQuery:
        return hipkv.indexer_quantize(
            query,
            weights,
            weight_factor=self.indexer.softmax_scale * self.indexer.n_head**-0.5,
            rotation=self.rotation(positions),
            launch=scratch.launch,
            **options,
        )

    def indexer_keys(self, cache: Cache) -> IndexerKeys:
        step = cache_step(self.indexer.k_cache.prefix)
        return IndexerKeys(
            cache,
            step.table,
            positions=step.positions,
            requests=step.requests,
            pool_size=self.compress_ratio,
        )

    def attend(self, q: Tensor, compressed: Keys | None, out: Tensor, undoes_rope: bool) -> None:
        step = cache_step(self.swa_cache_layer.prefix)
        rows = step.num_actual_tokens
        hipkv.sparse_mla(
            q[:rows],
            Keys(self.window, step.listed),
            self.scale,
            extra_keys=compressed,
            sinks=self.attn_sink,
            inverse_rotation=self.rotation(step.positions) if undoes_rope else None,
            out=out[:rows],
            batch_invariant=self.is_batch_invariant,
            splits=1 if compressed is None else 0,  # a window is too short to pay for a merge
            launch=scratch.launch,
        )
