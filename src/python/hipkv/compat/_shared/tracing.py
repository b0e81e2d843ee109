"""Under torch.jit.trace a size is a tensor on the host. These take either kind."""

from typing import TypeVar

from torch import Tensor

Value = TypeVar("Value", bool, int)


def at_most(values: Tensor, bound: int) -> Tensor:
    """A GPU's clamp refuses a host tensor."""
    return values.clamp(max=bound.to(values) if isinstance(bound, Tensor) else bound)


def fixed(value: Value) -> Value:
    """For a branch or a loop on sizes. A trace has only the steps taken, so its replays check."""
    if isinstance(value, Tensor):
        from hipkv.torch import expect_in_replays

        expect_in_replays(value)
        return value.item()
    return value
