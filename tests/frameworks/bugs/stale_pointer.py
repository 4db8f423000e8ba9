# PyTorch's own kernel uses a tensor over a freed one's address, while the GPU is busy.
#
# finding: use-after-free
# at: made freed bug
# each: working spinning
# checked: any
#
# case: guard
# each: working spinning
# flags: --mode guard
# finding: use-after-free
# at: made freed bug
# checked: none

import torch

from support import BUG, over, stall

tensor = torch.zeros(3 << 20, device="cuda")  # <- made
view = over(tensor.data_ptr(), tensor.numel())
ballast = torch.empty(1 << 28, device="cuda")
stall(ballast, 50)
if BUG:
    del tensor  # <- freed
view.add_(1)  # <- bug
torch.cuda.synchronize()
