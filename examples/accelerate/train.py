"""Fits a line with Accelerate, on the GPUs or CPUs of all hosts. docs/launcher.md deploys it."""

import argparse

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10)
args = parser.parse_args()

accelerator = Accelerator(cpu=not torch.cuda.is_available())
torch.manual_seed(0)
inputs = torch.randn(512, 8)
targets = inputs @ torch.randn(8, 1)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
batches = DataLoader(TensorDataset(inputs, targets), batch_size=32)
model, optimizer, batches = accelerator.prepare(model, optimizer, batches)
print(f"process {accelerator.process_index} of {accelerator.num_processes} has {len(batches)} batches")

for epoch in range(1, args.epochs + 1):
    for batch, wanted in batches:
        loss = torch.nn.functional.mse_loss(model(batch), wanted)
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
    accelerator.print(f"epoch {epoch} loss {accelerator.reduce(loss, 'mean').item():.6f}")
accelerator.end_training()
