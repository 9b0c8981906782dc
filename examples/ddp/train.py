"""Trains a byte-level GPT with DDP on the text files in a folder, and resumes from its own checkpoint.

torchrun --nproc-per-node 2 train.py --data DIR --checkpoints DIR
"""

import argparse
import hashlib
import os
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel

BYTES = 256


class Model(nn.Module):
    def __init__(self, width: int, layers: int, context: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(BYTES, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, BYTES))

    def forward(self, text: torch.Tensor) -> torch.Tensor:  # [batch, length] -> [batch, length, BYTES]
        length = text.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=text.device)
        hidden = self.tokens(text) + self.positions.weight[:length]
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, variable in (("--data", "FLODL_DATA_PATH"), ("--checkpoints", "FLODL_CHECKPOINT_PATH")):
        parser.add_argument(flag, type=Path, default=os.getenv(variable), required=not os.getenv(variable))
    sizes = {"steps": 2000, "save-every": 100, "batch": 16, "context": 64, "width": 128, "layers": 2}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    return parser.parse_args()


def read_text(folder: Path, context: int) -> torch.Tensor:
    data = b"\n".join(file.read_bytes() for file in sorted(folder.rglob("*.txt")))
    if len(data) <= context + 1:
        raise SystemExit(f"{folder} holds too little text in *.txt files.")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def save(state: dict, file: Path) -> None:
    """Whole or not at all, since this host may be switched off at any moment."""
    partial = file.with_suffix(".partial")
    with partial.open("wb") as stream:
        torch.save(state, stream)
        stream.flush()
        os.fsync(stream.fileno())
    partial.replace(file)


def main() -> None:
    options, gpu = parse_arguments(), torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if gpu else "cpu")
    if gpu:
        torch.cuda.set_device(device)
    dist.init_process_group(os.getenv("FLODL_BACKEND", "nccl") if gpu else "gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    text = read_text(options.data, options.context)

    torch.manual_seed(0)
    model = Model(options.width, options.layers, options.context).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    checkpoint, done = options.checkpoints / "checkpoint.pt", 0
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location=device, weights_only=True)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
    print(f"rank {rank} of {world} starts at step {done}")

    parallel = DistributedDataParallel(model)
    for step in range(done + 1, options.steps + 1):
        draws = torch.Generator().manual_seed(step * world + rank)
        starts = torch.randint(len(text) - options.context, (options.batch, 1), generator=draws)
        batch = text[starts + torch.arange(options.context + 1)].long().to(device)
        loss = nn.functional.cross_entropy(parallel(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and (step in (1, options.steps) or step % options.save_every == 0):
            save({"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint)
            print(f"step {step} loss {loss.item():.4f}")

    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    if rank == 0:
        save_file(weights, options.checkpoints / "model.safetensors")
    digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in weights.values()))
    print(f"rank {rank} of {world} ends with weights {digest.hexdigest()[:16]}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
