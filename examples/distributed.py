"""8-bit GaLore under FSDP2, with a checkpoint that resumes on any number of ranks.

torchrun --standalone --nproc-per-node 2 examples/distributed.py [--ddp] [--checkpoint FOLDER]
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import altopt


def state_of(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict:
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ddp", action="store_true", help="replicate, and exchange low-rank gradients")
    parser.add_argument("--checkpoint", type=Path, help="resume from this folder if it exists, and save to it")
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    torch.manual_seed(0)
    teacher = (torch.randn(128, 128) / 11).to(device)
    blocks = [nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128)) for _ in range(2)]
    model: nn.Module = nn.Sequential(*blocks).to(device)
    if not args.ddp:
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for module in [*blocks, model]:
            fully_shard(module, mesh=mesh)

    optimizer = altopt.AdamW8bit(altopt.galore_param_groups(model, rank=32, update_proj_gap=10, scale=1), lr=4e-3)
    if args.ddp:
        model = nn.parallel.DistributedDataParallel(model)
        altopt.low_rank_backward(model, optimizer)

    if args.checkpoint and args.checkpoint.exists():
        state = state_of(model, optimizer)
        dcp.load(state, checkpoint_id=args.checkpoint)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    torch.manual_seed(1 + dist.get_rank())
    for step in range(args.steps):
        inputs = torch.randn(256, 128, device=device)
        loss = nn.functional.mse_loss(model(inputs), inputs @ teacher)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and step in (0, args.steps - 1):
            print(f"step {step + 1}: loss {loss.item():.4f} on {optimizer.backend}")

    if args.checkpoint:
        dcp.save(state_of(model, optimizer), checkpoint_id=args.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
