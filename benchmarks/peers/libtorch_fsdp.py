"""Time the LibTorch example at stage 3 beside Python's FSDP2 on the same model, in turns.

libtorch_fsdp.py LIBTORCH_TRAINER [RANKS]

The status is 1 if the median ratio misses the goal.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional

# As in examples/hosts/libtorch.
VOCABULARY, HIDDEN, HEADS, LAYERS, LENGTH, ROWS, STEPS = 512, 384, 6, 24, 32, 8, 6
ROUNDS, WARMUP, GOAL = 5, 2, 1.2


class Block(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(HIDDEN), nn.LayerNorm(HIDDEN)
        self.qkv, self.out = nn.Linear(HIDDEN, 3 * HIDDEN, bias=False), nn.Linear(HIDDEN, HIDDEN)
        self.up, self.down = nn.Linear(HIDDEN, 4 * HIDDEN), nn.Linear(4 * HIDDEN, HIDDEN)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self) -> None:
        super().__init__()
        self.table, self.norm = nn.Embedding(VOCABULARY, HIDDEN), nn.LayerNorm(HIDDEN)
        self.positions = nn.Parameter(torch.randn(LENGTH, HIDDEN) * 0.02)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        nn.init.normal_(self.table.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        logits = self.norm(self.blocks(self.table(tokens) + self.positions)) @ self.table.weight.T
        return functional.cross_entropy(
            logits.flatten(0, 1), (tokens.flatten() * 7 + 3) % VOCABULARY
        )


def run_rank(rank: int, ranks: int, folder: str) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=ranks)
    torch.manual_seed(1)
    model = Transformer()
    mesh = dist.init_device_mesh("cpu", (ranks,))
    for part in [*model.blocks, model]:
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, eps=1e-6, weight_decay=0.1, fused=True)
    for step in range(STEPS):
        start = time.perf_counter()
        tokens = (torch.arange(ROWS * LENGTH).view(ROWS, LENGTH) * 5 + step % 2) % VOCABULARY
        optimizer.zero_grad()
        model(tokens.chunk(ranks)[rank]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        if rank == 0:
            print(f"ms {1e3 * (time.perf_counter() - start):.1f}", flush=True)
    dist.barrier()
    os._exit(0)  # An orderly exit sometimes hangs in gloo's teardown.


def step_ms(command: list[str]) -> float:
    # Both sides get the allocator that serves PyTorch best.
    environment = os.environ | {
        "LD_PRELOAD": "libtcmalloc_minimal.so.4",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }
    output = subprocess.check_output(command, env=environment, text=True, timeout=600)
    return statistics.median(float(ms) for ms in re.findall(r"ms (\S+)", output)[WARMUP:])


def main() -> None:
    ranks = sys.argv[2] if len(sys.argv) > 2 else "4"
    with tempfile.TemporaryDirectory() as folder:
        if sys.argv[1] == "--peer":
            torch.multiprocessing.spawn(run_rank, (int(ranks), folder), int(ranks))
            return
        mpirun = ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", ranks]
        print("| zeropar, ms | FSDP2, ms | Ratio |\n|--:|--:|--:|")
        ratios = []
        for _ in range(ROUNDS):
            ours = step_ms([*mpirun, sys.argv[1], "3", f"{folder}/weights"])
            theirs = step_ms([sys.executable, __file__, "--peer", ranks])
            ratios.append(theirs / ours)
            print(f"| {ours:.0f} | {theirs:.0f} | {ratios[-1]:.2f} |", flush=True)
    print(f"The median ratio is {statistics.median(ratios):.2f}, and the goal {GOAL}.")
    sys.exit(0 if statistics.median(ratios) >= GOAL else 1)


if __name__ == "__main__":
    main()
