"""One decode step: cache each request's new row, then attend to some of its tokens.

Runs with NumPy in the emulator, and with PyTorch on a GPU.
"""

import hipkv

if hipkv.platform == "emulator":
    import numpy as xp
else:
    import torch as xp

    xp.set_default_device("cuda")

# Eight pages of 16 rows. Two requests have 20 and 5 tokens, the new ones included.
cache = hipkv.Cache(xp.zeros((8, 16, 576), dtype=xp.float16))
table = hipkv.BlockTable(xp.asarray([[6, 2], [3, -1]]), page_size=16)
seq_lens = xp.asarray([20, 5])

new_rows = xp.full((2, 576), 6.0, dtype=xp.float16)
new_slots = hipkv.slot_mapping(table, seq_lens, num_tokens=2).slots
hipkv.mla_set(cache, new_slots, new_rows[:, :512], new_rows[:, 512:])

chosen_tokens = xp.asarray([[0, 7, 19], [1, 4, -1]])
keys = hipkv.Keys(cache, hipkv.index_to_slot(table, chosen_tokens).slots)
q = xp.zeros((2, 16, 576), dtype=xp.float16)
out = hipkv.sparse_mla(q, keys, softmax_scale=576**-0.5).out

# A query of zeros takes the mean of its keys, of which only the new one is not zero.
means = out[:, 0, 0].tolist()
print(f"hipkv {hipkv.__version__} on {hipkv.device_info().name}: {means}")
assert means == [2, 3]
