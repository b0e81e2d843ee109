"""DeepSeek-V4.1's compressors and indexers, on SGLang's pools. The rest of the layer is V4's."""

from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor

import hipkv
from hipkv import Cache, IndexerKeys, Rotation, Scaling

from .._common import scratch
from .._deepseek_v41 import Choice, Chooser, Query, compress
from .deepseek_v4_caches import scaling_of
from .deepseek_v4_compressor import rings_of

_SCALING = Scaling(least_scale=1e-4)  # as SGLang's own MXFP4 writers have it


class SharedRows:
    """A layer's part in the compressed rows and the selection that it shares with others."""

    def __init__(self, layer: Any, model: Any, rows: int, longest: int) -> None:
        self.layer, self.k, self.blocks = layer, model.index_topk, model.candidate_topk_blocks
        self.chooser = Chooser(model, layer.layer_id, rows, longest, layer.attn_sink.device)
        self.choice(rows)  # which reserves it

    def choice(self, rows: int) -> Choice:
        device, widths = self.layer.attn_sink.device, (self.k, self.k, self.blocks)
        return Choice(
            *(
                scratch.reserve(name, rows * width, torch.int32, device).view(rows, width)
                for name, width in zip(Choice._fields, widths, strict=True)
            )
        )

    def project(self, x: Tensor, q_latent: Tensor) -> tuple[Any, ...]:
        """The compressor's values and gates, and the indexer's query and weights; or None."""
        compressor, indexer = self.layer.compressor, self.layer.indexer
        if indexer is None:
            return None, None, None, None
        query = indexer.wq_b(q_latent)[0].unflatten(1, (indexer.n_heads, indexer.index_head_dim))
        values, gates = (None, None) if compressor is None else compressor.project(x)
        return values, gates, query, indexer.head_weights_raw(x)

    def update(
        self, cache: Cache, rotation: Rotation, values: Any, gates: Any, query: Any, weights: Any
    ) -> Tensor:
        """Writes and chooses, if this layer does. Returns the slots that it attends to."""
        layer, backend, rows = self.layer, get_attn_backend(), len(rotation.positions)
        choice, step = self.choice(rows), backend.compressed[layer.compress_ratio]
        if query is None:
            return choice.slots
        key_caches = self._key_caches(backend.token_to_kv_pool)
        if values is not None:
            self._write(values[:rows], gates, cache, key_caches, rotation)
        scales = query.new_empty(rows, query.shape[1], 4, dtype=torch.uint8)
        quantized = hipkv.indexer_quantize(
            query[:rows],
            weights[:rows],
            rotation=rotation,
            scaling=_SCALING,
            weight_factor=layer.indexer.head_weight_scale,
            out_scales=scales,
            launch=scratch.launch,
        )
        keys = IndexerKeys(
            table=step.key_table,
            positions=rotation.positions,
            requests=backend.rows.requests,
            pool_size=layer.compress_ratio,
            **key_caches,
        )
        self.chooser.choose(Query(*quantized, scales), keys, step.table, step.most_keys, choice)
        return choice.slots

    def _key_caches(self, pool: Any) -> dict[str, Any]:
        """On ROCm, SGLang keeps the codes and the scales in two buffers."""
        layer = self.layer.layer_id
        page_size = pool.get_index_k_page_size(self.layer.compress_ratio)

        def cache(pages: Tensor, format: Any) -> Cache:
            return Cache(pages.view(torch.uint8).view(len(pages), page_size, -1), format)

        if not pool.low_ratio_index_k_is_split(layer):
            return {"cache": cache(pool.get_index_k_with_scale_buffer(layer), "indexer_mxfp4")}
        return {
            "cache": cache(pool.get_index_k_fp4_payload_buffer(layer), "indexer_mxfp4_codes"),
            "scale_cache": cache(pool.get_index_k_fp4_scale_buffer(layer), "indexer_mxfp4_scales"),
        }

    def _write(
        self,
        values: Tensor,
        gates: Any,
        cache: Cache,
        key_caches: dict[str, Any],
        rotation: Rotation,
    ) -> None:
        layer, backend, ratio = self.layer, get_attn_backend(), self.layer.compress_ratio
        (call,) = backend.compressed[ratio].calls
        out = torch.empty(values.shape, dtype=torch.bfloat16, device=values.device)
        both = {"rotation": rotation, "slots": call.slots, "round_rotated": True}
        options: dict[str, Any] = {"cache": cache, "scaling": scaling_of(cache), "out": out}
        if gates is not None:
            options |= rings_of(
                backend.token_to_kv_pool.get_attention_compress_states(layer.layer_id)
            )
            options |= {"gates": gates[: len(out)], "state_slots": call.state_slots}
            options["decode"] = call.decode
        compress(values, ratio, layer.compressor.norm.weight, layer.eps, **both, **options)
        keys, norm = layer.indexer.forward_wk(out), layer.indexer.k_norm.weight
        compress(keys, ratio, norm, layer.eps, scaling=_SCALING, **both, **key_caches)
