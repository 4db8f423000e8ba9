# A kernel reads a freed tensor that has a tag. With that suppressed, it gets the old values.
#
# shell: echo use-after-free:kernel:elementwise > known
# shell: $CTL run --suppressions known -- python3 $APP
# says: suppressed
# prints: sum 7168
# checked: any

import torch

from support import over

for _ in range(1000):
    tensor = torch.full((1024,), 7.0, device="cuda")
    view, result = over(tensor.data_ptr(), 1024), torch.empty(1024, device="cuda")
    del tensor
torch.cuda.synchronize()
torch.mul(view, 1, out=result)
print(f"sum {result.sum().item():.0f}")
