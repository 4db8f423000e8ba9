# A token is beyond the vocabulary. PyTorch's own traceback would blame the last line.
#
# each: eager compiled
# finding: device-assert
# at: bug
# says: assertion `
# checked: any
# extra-seconds: 30

import sys

import torch

from support import BUG, stall

embedding = torch.nn.Embedding(1000, 64, device="cuda")
look_up = torch.compile(embedding) if sys.argv[1] == "compiled" else embedding
tokens = torch.arange(990, 1000, device="cuda")
hidden = look_up(tokens).tanh()
stall(torch.empty(1 << 28, device="cuda"), 100)
hidden = hidden + look_up(tokens - 1)
hidden = hidden + look_up(tokens + BUG)  # <- bug
hidden = hidden + look_up(tokens - 2)
print(hidden.tanh().isfinite().all().item())
