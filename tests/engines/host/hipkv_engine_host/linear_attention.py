"""The small GLM-5.3-Flash has this layer only because its state sets the size of a page."""

import torch


def silent_linear_attention(layer, hidden_states, *arguments, **options):
    assert not layer.o_proj.weight.any(), "only a layer that adds nothing can be left out"
    return torch.zeros_like(hidden_states)
