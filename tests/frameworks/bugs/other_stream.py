# A tensor is freed and its memory taken again while another stream has yet to read it.
# With `listed`, the next tensor is first used as the last of many arguments.
#
# finding: use-after-free
# at: made freed bug
# each: working spinning listed
# checked: any
# alone: the host must stay ahead of the GPU

import sys

import torch

from support import BUG, stall

side, ballast = torch.cuda.Stream(), torch.empty(1 << 28, device="cuda")
others = [torch.empty(8, device="cuda") for _ in range(50)]
torch._foreach_zero_(others)
tensor = torch.ones(1 << 20, device="cuda")  # <- made
result = tensor * 2
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    stall(ballast, 300)
    torch.mul(tensor, 2, out=result)  # <- bug
if not BUG:
    tensor.record_stream(side)
del tensor  # <- freed
successor = torch.empty(1 << 20, device="cuda")
if "listed" in sys.argv:
    torch._foreach_zero_([*others, successor])
else:
    successor.zero_()
torch.cuda.synchronize()
assert result.min().item() == 2
