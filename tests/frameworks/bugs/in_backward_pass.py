# The gradient that a backward pass is given claims more elements than its memory has.
#
# finding: out-of-bounds read
# at: made backward
# checked: some

import torch

from support import BUG, over

values = torch.ones(1001, device="cuda", requires_grad=True)
gradient = torch.ones(1000 if BUG else 1001, device="cuda")  # <- made
results, given = [values.sin(), values.sum()], over(gradient.data_ptr(), 1001)
torch.autograd.backward(results, [given, None])  # <- backward
print(values.grad.sum().item())
