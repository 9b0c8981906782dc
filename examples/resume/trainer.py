"""Trains a small Llama to count with transformers' Trainer, and resumes from the last checkpoint.

It needs transformers and accelerate.
"""

import argparse
import os

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", default=os.getenv("FLODL_CHECKPOINT_PATH", "."))
parser.add_argument("--steps", type=int, default=60)
options = parser.parse_args()

set_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes))
rows = [(torch.arange(16) + start) % 64 for start in range(512)]
arguments = TrainingArguments(
    options.output,
    max_steps=options.steps,
    learning_rate=3e-3,
    lr_scheduler_type="constant",
    logging_steps=1,
    save_steps=10,
    save_total_limit=2,
    disable_tqdm=True,
    use_cpu=not torch.cuda.is_available(),
    ddp_backend=os.getenv("FLODL_BACKEND"),
)
trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
trainer.train(resume_from_checkpoint=get_last_checkpoint(options.output))
trainer.save_model()
