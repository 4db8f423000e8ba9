# Batch normalisation is given one running mean for five channels, and its kernel reads on.
# After pytorch/pytorch#193097.
#
# finding: out-of-bounds read of 4 bytes in global memory
# at: made
# says: batch_norm_backward
# says: after a 4-byte allocation
# checked: some

import torch

from support import BUG

CHANNELS = 5
mean = torch.zeros(1 if BUG else CHANNELS, device="cuda")  # <- made
variance, scale = torch.ones(2, CHANNELS, device="cuda")
images = torch.ones(3, CHANNELS, 4, 7, device="cuda").transpose(2, 3)
gradients = torch.ops.aten.native_batch_norm_backward(
    images, images, scale, mean, variance, None, None, False, 1e-5, [True, True, False]
)
print(gradients[1].tolist())
