# A tensor is freed and its memory taken again while another stream has yet to read it.
#
# finding: use-after-free
# at: made freed bug
# each: working spinning
# checked: any
# alone: the host must stay ahead of the GPU

import torch

from support import BUG, stall

side, ballast = torch.cuda.Stream(), torch.empty(1 << 28, device="cuda")
tensor = torch.ones(1 << 20, device="cuda")  # <- made
result = tensor * 2
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    stall(ballast, 300)
    torch.mul(tensor, 2, out=result)  # <- bug
if not BUG:
    tensor.record_stream(side)
del tensor  # <- freed
successor = torch.zeros(1 << 20, device="cuda")
torch.cuda.synchronize()
assert result.min().item() == 2
