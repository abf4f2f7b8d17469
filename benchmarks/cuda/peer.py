"""Train a Llama with a tied head on one GPU, in plain PyTorch at its best: bf16 autocast, flash
attention, fused AdamW, and torch.compile on each block and the loss. Prints the median step in ms.
"""

import argparse
import statistics
import time

import torch
from torch import Tensor, nn
from torch.nn import functional

WARMUP = 4


def rotate(x: Tensor, cosine: Tensor, sine: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cosine - high * sine, high * cosine + low * sine], dim=-1).type_as(x)


def block(sizes: argparse.Namespace) -> nn.ModuleDict:
    hidden, inner = sizes.hidden, sizes.intermediate
    projected = hidden + 2 * sizes.kv_heads * (hidden // sizes.heads)
    return nn.ModuleDict(
        {
            "attention_norm": nn.RMSNorm(hidden),
            "qkv": nn.Linear(hidden, projected, bias=False),
            "out": nn.Linear(hidden, hidden, bias=False),
            "mlp_norm": nn.RMSNorm(hidden),
            "gate_up": nn.Linear(hidden, 2 * inner, bias=False),
            "down": nn.Linear(inner, hidden, bias=False),
        }
    )


def run_block(layers: nn.ModuleDict, x: Tensor, cosine: Tensor, sine: Tensor) -> Tensor:
    head_size = 2 * cosine.shape[-1]
    all_heads = layers["qkv"](layers["attention_norm"](x)).unflatten(-1, (-1, head_size))
    heads = x.shape[-1] // head_size
    kv_heads = (all_heads.shape[2] - heads) // 2
    q, k, v = all_heads.transpose(1, 2).split([heads, kv_heads, kv_heads], dim=1)
    attended = functional.scaled_dot_product_attention(
        rotate(q, cosine, sine), rotate(k, cosine, sine), v, is_causal=True, enable_gqa=True
    )
    x = x + layers["out"](attended.transpose(1, 2).flatten(2))
    gate, up = layers["gate_up"](layers["mlp_norm"](x)).chunk(2, dim=-1)
    return x + layers["down"](functional.silu(gate) * up)


def head_loss(norm: nn.Module, table: Tensor, x: Tensor, labels: Tensor) -> Tensor:
    logits = functional.linear(norm(x), table)
    return functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def step_times(args: argparse.Namespace) -> list[float]:
    with torch.device(args.device):
        embedding = nn.Embedding(args.vocabulary, args.hidden)
        blocks = [block(args) for _ in range(args.layers)]
        norm = nn.RMSNorm(args.hidden)
        tokens = torch.randint(args.vocabulary, (args.micro_batch, args.seq + 1))
        half = args.hidden // args.heads // 2
        angles = torch.outer(torch.arange(args.seq), 10000.0 ** (-torch.arange(half) / half))
    cosine, sine = angles.cos(), angles.sin()
    nn.init.normal_(embedding.weight, std=0.02)
    parameters = list(nn.ModuleList([embedding, *blocks, norm]).parameters())
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True)
    compiled_block, compiled_loss = torch.compile(run_block), torch.compile(head_loss)

    times = []
    for _ in range(args.steps):
        start = time.perf_counter()
        with torch.autocast(args.device, torch.bfloat16):
            x = embedding(tokens[:, :-1]).bfloat16()
            for layers in blocks:
                x = compiled_block(layers, x, cosine, sine)
            loss = compiled_loss(norm, embedding.weight, x, tokens[:, 1:])
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for the step
        times.append(1e3 * (time.perf_counter() - start))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    model = ["vocabulary", "hidden", "intermediate", "layers", "heads", "kv_heads"]
    for name in [*model, "seq", "micro_batch", "steps"]:
        parser.add_argument(name, type=int)
    parser.add_argument("--device", default="cuda")
    print(statistics.median(step_times(parser.parse_args())[WARMUP:]))


if __name__ == "__main__":
    main()
