"""Models with random weights, and what the tests and the benchmark do with them."""

import random

import torch


def gpt2(layers=12):
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("cuda"):
        return GPT2LMHeadModel(GPT2Config(n_layer=layers))


def llama(layers=4):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "vocab_size": 50000}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 4}
    with torch.device("cuda"):
        return LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **sizes, **heads))


def resnet50(full=True):
    """Unless `full`, it has only the first blocks of its first two stages."""
    from torchvision.models.resnet import Bottleneck, ResNet

    with torch.device("cuda"):
        model = ResNet(Bottleneck, [3, 4, 6, 3] if full else [1, 1, 1, 1])
        if not full:
            model.layer3 = model.layer4 = torch.nn.Identity()
            model.fc = torch.nn.Linear(512, 1000)
    return model


def captured(step):
    """A function that replays `step` from a CUDA graph."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
        step()
    with torch.cuda.graph(graph, stream=side):
        result = step()

    # The graph uses the tensors that `step` holds.
    def replay(_kept=step):
        graph.replay()
        return result

    return replay


def trainer(model, loss, graphed=False, bf16=True):
    """A function that takes one training step, and gives its loss."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, capturable=graphed)

    def step():
        with torch.autocast("cuda", torch.bfloat16, bf16, cache_enabled=not graphed):
            value = loss()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        return value.detach()

    return captured(step) if graphed else step


def gpt2_trainer(model, batch=8, length=512, graphed=False):
    tokens = torch.randint(50000, (batch, length), device="cuda")
    return trainer(model, lambda: model(tokens, labels=tokens).loss, graphed)


def changing_trainer(model, batch=4):
    """Each step takes sequences of another length, the same in every process."""
    lengths = random.Random(0)

    def loss():
        tokens = torch.randint(50000, (batch, lengths.randint(256, 1024)), device="cuda")
        return model(tokens, labels=tokens).loss

    return trainer(model, loss)


def lora(model):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj"]))


def graph_trainer(width=256, bf16=True):
    """A network that passes messages along edges. Each step takes a graph of another size."""
    sizes = random.Random(0)
    layers = torch.nn.ModuleList(torch.nn.Linear(2 * width, width) for _ in range(4)).cuda()

    def loss():
        nodes = sizes.randint(5_000, 40_000)
        sources, targets = torch.randint(nodes, (2, nodes * sizes.randint(4, 12)), device="cuda")
        state = torch.randn(nodes, width, device="cuda")
        for layer in layers:
            received = torch.zeros_like(state).index_add(0, targets, state[sources])
            state = layer(torch.cat([state, received], 1)).relu()
        return state.float().square().mean()

    return trainer(layers, loss, bf16=bf16)


def image_trainer(model, graphed=False, batch=7):
    with torch.device("cuda"):
        images, labels = torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))
    return trainer(model, lambda: torch.nn.functional.cross_entropy(model(images), labels), graphed)


def generator(model, tokens, **options):
    """A function that continues one prompt by `tokens` tokens."""
    model = model.to(torch.bfloat16).eval()
    prompt = torch.randint(50000, (1, 16), device="cuda")
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    mask = torch.ones_like(prompt)
    return lambda: model.generate(
        prompt, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths, **options
    )
