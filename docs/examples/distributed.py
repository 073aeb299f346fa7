"""Trains a small language model on two or more ranks, each within its own budget.

torchrun --standalone --nproc-per-node 2 docs/examples/distributed.py [--fsdp] [--compiler aten]
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from remat import measure, remat_backend

VOCABULARY, WIDTH, DEPTH, BATCH, LENGTH = 256, 64, 6, 16, 128


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))

    def forward(self, ids):
        x = self.embed(ids[:, :-1])
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), ids[:, 1:].flatten())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fsdp", action="store_true", help="shard the weights, in place of DDP")
    parser.add_argument("--budget", default="30MiB", help="for each rank")
    parser.add_argument("--compiler", default="inductor")
    args = parser.parse_args()

    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if device.type != "cpu":
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(dist.get_default_backend_for_device(device))
    torch.manual_seed(0)
    model = Model().to(device)

    backend = remat_backend(budget=args.budget, compiler=args.compiler)
    for block in model.blocks:
        block.compile(backend=backend)
    if args.fsdp:
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for part in (*model.blocks, model):
            fully_shard(part, mesh=mesh)
    else:
        model = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def step():
        starts = torch.randint(VOCABULARY, (BATCH, 1), device=device)
        losses.append(model((starts + torch.arange(LENGTH + 1, device=device)) % VOCABULARY))
        losses[-1].backward()

    torch.manual_seed(dist.get_rank())
    losses = []
    for number in range(1, 6):
        peak = measure(step, device).peak_bytes
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {number}: loss {losses[-1].item():.3f}, peak {peak / 2**20:.1f} MiB")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
