"""Other libraries' functions on hipkv, so that switching is one changed import. Needs PyTorch.

Upstream kernels refuse bad arguments with RuntimeError. Every hipkv.Error is one.
"""

from .. import torch as torch
