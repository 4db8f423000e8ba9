# After steps whose shapes change, and with the GPU behind, a tensor is overrun or used after its
# memory has gone to another.
#
# each: overrun far wide far-wide
# finding: out-of-bounds write
# at: made launch
# checked: some
#
# case: stale
# each: stale stale-view
# finding: use-after-free write
# at: made freed launch
# checked: some
#
# case: expandable-segments
# args: overrun
# shell: PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True $CTL run -- python3 $APP "$@"
# finding: out-of-bounds write
# at: made launch
# checked: some
#
# case: stale-in-expandable-segments
# args: stale
# shell: PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True $CTL run -- python3 $APP "$@"
# finding: use-after-free write
# at: made freed launch
# checked: some

import random
import sys

import torch
import triton
import triton.language as tl

import models
from support import BUG, over, sleep


@triton.jit(do_not_specialize=["first"])
def clear(values, first, wide: tl.constexpr):
    tl.store(values + (first.to(tl.int64) if wide else first) + tl.arange(0, 1024), 0.0)


kind, sizes = sys.argv[1], random.Random(0)
model = torch.nn.Sequential(*(torch.nn.Linear(700, 700) for _ in range(4))).cuda()
step = models.trainer(model, lambda: model(torch.ones(rows, 700, device="cuda")).sum())
for index in range(60):
    rows, last = sizes.randint(500, 2000), index == 59
    if index == 57:
        sleep(250)
    step()
    tensor = torch.empty(rows * 512, device="cuda")  # <- made
    view, first = over(tensor.data_ptr(), len(tensor)), len(tensor) - 1024
    if last and BUG:
        first += {"overrun": 1024, "wide": 1024, "far": 5000, "far-wide": 5000}.get(kind, 0)
    if kind.startswith("stale"):
        view, first = view[-2048:] if kind == "stale-view" else view, 0
        kept = None if last and BUG else tensor
        del tensor  # <- freed
        successor = torch.empty(rows * 512, device="cuda")
    clear[(1,)](view, first, wide="wide" in kind)  # <- launch
torch.cuda.synchronize()
