"""Trains a small model to count with FSDP, and resumes from the newest folder, on any number of ranks."""

import argparse
import os
import shutil
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", type=Path, default=os.getenv("FLODL_CHECKPOINT_PATH", "."))
parser.add_argument("--steps", type=int, default=60)
options = parser.parse_args()


def saved() -> list[Path]:
    return sorted(options.output.glob("step-*"), key=lambda folder: int(folder.name[5:]))


gpu = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if gpu else "cpu")
if gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if gpu else "gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 64)).to(device)
fully_shard(model)
optimizer, done = torch.optim.AdamW(model.parameters(), lr=3e-3), 0

if folders := saved():
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments, "step": 0}
    dcp.load(state, checkpoint_id=folders[-1])
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    done = state["step"]

tokens = torch.arange(64, device=device)
for step in range(done + 1, options.steps + 1):
    loss = nn.functional.cross_entropy(model(tokens), (tokens + 1) % 64)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if dist.get_rank() == 0:
        print({"step": step, "loss": f"{loss.item():.4f}"})
    if step % 10 == 0:
        weights, moments = get_state_dict(model, optimizer)
        state = {"model": weights, "optimizer": moments, "step": step}
        dcp.save(state, checkpoint_id=options.output / f"step-{step}")
        for folder in saved()[:-2] if dist.get_rank() == 0 else ():
            shutil.rmtree(folder)
dist.destroy_process_group()
