"""The small models' experts add nothing, so the engines' kernels for them are left out."""

import torch


def silent_experts(layer, hidden_states, *arguments, **options):
    assert not layer.shared_experts.down_proj.weight.any(), "these experts add something"
    return torch.zeros_like(hidden_states)
