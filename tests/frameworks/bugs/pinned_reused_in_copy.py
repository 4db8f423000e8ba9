# A pinned tensor goes back to PyTorch, and on to another, while a copy that PyTorch does not know
# of is queued.
#
# finding: use-after-free read of 1000000 bytes
# at: made freed bug
# checked: any

import ctypes

import torch

from support import BUG, pointer, sleep

copy = ctypes.CDLL("libcuda.so.1").cuMemcpyHtoDAsync_v2
rows = torch.zeros(2, 250_000, device="cuda")
torch.empty(250_000, pin_memory=True)
sleep(250)
for number, row in enumerate(rows):
    staged = torch.full((250_000,), float(number), pin_memory=True)  # <- made
    if BUG:
        copy(pointer(row), pointer(staged), ctypes.c_size_t(staged.nbytes), None)  # <- bug
    else:
        row.copy_(staged, non_blocking=True)
    del staged  # <- freed
assert rows[:, 0].tolist() == [0, 1]
