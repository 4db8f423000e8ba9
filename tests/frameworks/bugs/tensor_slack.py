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
# each: after before
# checked: any

import sys

import torch

from support import BUG, over

tensor = torch.zeros(250, device="cuda")  # <- made
shift = BUG * {"after": 4, "before": -4}[sys.argv[1]]
over(tensor.data_ptr() + shift, 250).fill_(1)  # <- bug
print(tensor.sum().item())
