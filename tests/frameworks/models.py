"""Models with random weights, and what the tests and the benchmark do with them."""

import torch


def gpt2(layers=12, dropout=0.1):
    from transformers import GPT2Config, GPT2LMHeadModel

    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    with torch.device("cuda"):
        return GPT2LMHeadModel(GPT2Config(n_layer=layers, **rates))


def trainer(model, loss):
    """A function that takes one training step in bf16, and gives its loss."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            value = loss()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        return value.detach()

    return step


def gpt2_trainer(model, batch=8, length=512):
    tokens = torch.randint(50000, (batch, length), device="cuda")
    return trainer(model, lambda: model(tokens, labels=tokens).loss)


def resnet50_trainer(batch=16, prepare=lambda model: model):
    from torchvision.models import resnet50

    with torch.device("cuda"):
        model = prepare(resnet50())
        images, labels = torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))
    return trainer(model, lambda: torch.nn.functional.cross_entropy(model(images), labels))


def generator(model, tokens):
    """A function that continues one prompt by `tokens` tokens."""
    model = model.to(torch.bfloat16).eval()
    prompt = torch.randint(50000, (1, 16), device="cuda")
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    mask = torch.ones_like(prompt)
    return lambda: model.generate(
        prompt, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths
    )
