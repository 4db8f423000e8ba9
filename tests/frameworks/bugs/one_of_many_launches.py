# One kernel is queued from many lines, behind a long one. The report names the line that overran.
#
# finding: out-of-bounds write
# at: made bug
# never: several launches

import torch

from support import BUG, over, sleep

tensor = torch.ones(1024, device="cuda")  # <- made
view = over(tensor.data_ptr(), 1024 + 4 * BUG)
sleep(50)
tensor.fill_(1)
tensor.fill_(2)
view.fill_(3)  # <- bug
tensor.fill_(4)
tensor.fill_(5)
print(tensor.sum().item())
