# The padding rows of a batch are never written, in a block that an earlier tensor has filled.
# After vllm-project/vllm#37442.
#
# each: float32 bfloat16 uint8
# flags: --uninitialised
# finding: uninitialised-read
# at: made bug
# checked: some

import sys

import torch

from support import BUG

dtype = getattr(torch, sys.argv[1])
for _ in range(300):
    torch.ones(64, 512, dtype=dtype, device="cuda")
rows = torch.empty(64, 512, dtype=dtype, device="cuda")  # <- made
rows[: 63 if BUG else 64].fill_(1)
print(rows.amax().item())  # <- bug
