"""Mistakes that a plug-in could make, to show that the check notices them."""

import dataclasses
import os

import hipkv


def write_other_indexer_layout(indexer_quantize):
    def wrong(*arguments, cache=None, **options):
        if cache is not None:
            other = "indexer" if cache.format == "indexer_shuffled" else "indexer_shuffled"
            cache = dataclasses.replace(cache, format=other)
        return indexer_quantize(*arguments, cache=cache, **options)

    return wrong


def write_next_slot(mla_set):
    return lambda cache, slots, *rest, **options: mla_set(cache, slots + 1, *rest, **options)


def write_next_long_group(compress):
    def wrong(values, positions, ratio, *, slots, **options):
        compress(values, positions, ratio, slots=slots + (ratio == 128), **options)

    return wrong


def ignore_candidates(select):
    return lambda *arguments, blocks=None, block_size=0, **options: select(*arguments, **options)


def forget_rings(compress):
    def wrong(*arguments, value_states=None, **options):
        if value_states is not None:
            value_states.zero_()
        compress(*arguments, value_states=value_states, **options)

    return wrong


FAULTS = {
    "candidates": ("select", ignore_candidates),
    "rings": ("compress", forget_rings),
    "indexer-layout": ("indexer_quantize", write_other_indexer_layout),
    "slot": ("mla_set", write_next_slot),
    "compressed-slot": ("compress", write_next_long_group),
}


def plant_fault():
    if fault := os.environ.get("PLANTED_FAULT"):
        name, spoil = FAULTS[fault]
        setattr(hipkv, name, spoil(getattr(hipkv, name)))
