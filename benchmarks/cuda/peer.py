"""Train a Llama with a tied head on one GPU, in plain PyTorch at its best.

It uses bf16 autocast, a fused attention kernel, fused AdamW, and torch.compile on each block and on
the loss. The host never waits for a step. It writes each step's loss and time as train does.
"""

import argparse
import json
import os
import sys
import time
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

ATTENTION = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


class Stopwatch:
    """Measures the time between marks, in the GPU's stream if there is one."""

    def __init__(self, device: str) -> None:
        self.on_gpu = device == "cuda"
        self.events: list[torch.cuda.Event] = []
        self.seconds: list[float] = []

    def mark(self) -> None:
        if self.on_gpu:
            self.events.append(torch.cuda.Event(enable_timing=True))
            self.events[-1].record()
        else:
            self.seconds.append(time.perf_counter())

    def intervals_ms(self) -> list[float]:
        if self.on_gpu:
            torch.cuda.synchronize()
            return [start.elapsed_time(end) for start, end in pairwise(self.events)]
        return [1e3 * (end - start) for start, end in pairwise(self.seconds)]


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


def train(args: argparse.Namespace) -> list[dict[str, float]]:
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
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, weight_decay=0.0, fused=True)
    compiled_block = torch.compile(run_block, mode=args.mode, fullgraph=True, dynamic=False)
    compiled_loss = torch.compile(head_loss, mode=args.mode, fullgraph=True, dynamic=False)

    losses, stopwatch = [], Stopwatch(args.device)
    stopwatch.mark()
    for _ in range(args.steps):
        with torch.autocast(args.device, torch.bfloat16), sdpa_kernel(ATTENTION[args.attention]):
            x = embedding(tokens[:, :-1]).bfloat16()
            for layers in blocks:
                x = compiled_block(layers, x, cosine, sine)
            loss = compiled_loss(norm, embedding.weight, x, tokens[:, 1:])
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
        stopwatch.mark()
    times = stopwatch.intervals_ms()
    return [{"loss": loss.item(), "step_ms": ms} for loss, ms in zip(losses, times, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    model = ["vocabulary", "hidden", "intermediate", "layers", "heads", "kv_heads"]
    for name in [*model, "seq", "micro_batch", "steps"]:
        parser.add_argument(name, type=int)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--attention", choices=ATTENTION, default="flash")
    parser.add_argument("--mode", default="default", help="torch.compile's mode")
    parser.add_argument("--cache", help="a folder for the compiled kernels")
    parser.add_argument("--metrics", type=Path, required=True)
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} finds no GPU")
    if args.cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = args.cache
    print(f"PyTorch {torch.__version__}", flush=True)
    args.metrics.write_text("".join(json.dumps(record) + "\n" for record in train(args)))


if __name__ == "__main__":
    main()
