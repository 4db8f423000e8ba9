# PyTorch's own kernel writes one element outside a tensor, short of the guard page.
#
# finding: out-of-bounds write of 4 bytes
# at: made bug
# says: 1000-byte allocation
# each: after before
#
# case: unchecked
# flags: --machine-code off
# finding: canary-overwritten
# at: made bug
# says: 1000-byte allocation
# each: after before busy
# checked: any

import sys

import torch

from support import BUG, over, sleep

if sys.argv[1] == "busy":
    # The GPU is behind for all of the tensor's life. CUDA loads each kernel at its first launch.
    torch.zeros(1, device="cuda").fill_(1).sum()
    sleep(1000)
tensor = torch.zeros(250, device="cuda")  # <- made
shift = BUG * (-4 if sys.argv[1] == "before" else 4)
over(tensor.data_ptr() + shift, 250).fill_(1)  # <- bug
total = tensor.sum()
del tensor
print(total.item())
