# Trains GPT-2 and ResNet-50 and generates text: eagerly, compiled, and replayed from a graph.
#
# needs: transformers torchvision
# each: gpt2 resnet50 generation gpt2_graphed gpt2_compiled resnet50_compiled generation_compiled
# flags: --tensors
# checked: any

import os

import torch

import models
from support import digest, run_named


def train(step):
    print(digest(*(step().clone() for _ in range(4))))


def gpt2():
    train(models.gpt2_trainer(models.gpt2(), batch=3, length=257))


def resnet50():
    train(models.resnet50_trainer())


def generation():
    print(digest(models.generator(models.gpt2(), 40)()))


def gpt2_graphed():
    model = models.gpt2(layers=4, dropout=0.0).transformer
    x = torch.randn(3, 257, 768, device="cuda", requires_grad=True)
    blocks = torch.cuda.make_graphed_callables(tuple(model.h), tuple((x,) for _ in model.h))
    for _ in range(3):
        hidden = x
        for block in blocks:
            hidden = block(hidden)
        print(digest(hidden, *torch.autograd.grad(hidden.square().sum(), x)))


def gpt2_compiled():
    model = torch.compile(models.gpt2(layers=2), mode="reduce-overhead")
    train(models.gpt2_trainer(model, batch=3, length=257))


def resnet50_compiled():
    train(models.resnet50_trainer(prepare=torch.compile))


def generation_compiled():
    model = models.gpt2(layers=2)
    model.generation_config.cache_implementation = "static"
    model.forward = torch.compile(model.forward, mode="reduce-overhead")
    print(digest(models.generator(model, 40)()))


if __name__ == "__main__":
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch._inductor.config.deterministic = True
    run_named(globals())
