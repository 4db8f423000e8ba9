# Trains GPT-2 and ResNet-50 and generates text: eagerly, replayed from a graph, and compiled.
# Compiling takes minutes at full depth, so those models are shallow unless FULL_DEPTH is set.
#
# needs: transformers torchvision
# each: gpt2+generation+gpt2_graphed resnet50+resnet50_graphed
# extra-seconds: 60
# checked: any
#
# case: uninitialised
# each: gpt2+generation+gpt2_graphed resnet50 gpt2_many_tokens
# flags: --uninitialised
# extra-seconds: 60
# checked: any
#
# case: compiled
# each: resnet50_compiled gpt2_compiled generation_compiled
# extra-seconds: 90
# checked: some

import os

import torch
import torch._inductor.config

import models
from support import assert_compiled_to_graphs, digest, run_named

FULL = "FULL_DEPTH" in os.environ
LAYERS = 12 if FULL else 1


def train(step):
    losses = torch.stack([step().clone() for _ in range(4)])
    assert losses.isfinite().all() and losses[-1] < losses[0], losses
    print(digest(losses))


def generate(model, **options):
    result = models.generator(
        model, 20, output_logits=True, return_dict_in_generate=True, **options
    )()
    print(digest(result.sequences, *result.logits))


def gpt2():
    train(models.gpt2_trainer(models.gpt2(), batch=3, length=257))


def gpt2_many_tokens():
    """An embedding's backward pass sorts its indices once there are over 3,072."""
    train(models.gpt2_trainer(models.gpt2(layers=1)))


def gpt2_graphed():
    train(models.gpt2_trainer(models.gpt2(), batch=3, length=257, graphed=True))


def gpt2_compiled():
    model = torch.compile(models.gpt2(LAYERS), mode="reduce-overhead")
    train(models.gpt2_trainer(model, batch=3, length=257))
    assert_compiled_to_graphs()


def resnet50():
    train(models.image_trainer(models.resnet50()))


def resnet50_graphed():
    model = models.resnet50().to(memory_format=torch.channels_last)
    train(models.image_trainer(model, graphed=True))


def resnet50_compiled():
    train(models.image_trainer(torch.compile(models.resnet50(FULL), mode="reduce-overhead")))
    assert_compiled_to_graphs()


def generation():
    generate(models.gpt2())


def generation_compiled():
    # With this cache, Transformers compiles the step that makes one token.
    generate(models.gpt2(LAYERS), cache_implementation="static")
    assert_compiled_to_graphs()


if __name__ == "__main__":
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch._inductor.config.deterministic = True
    torch._inductor.config.compile_threads = 4
    torch._inductor.config.triton.autotune_pointwise = FULL
    run_named(globals())
