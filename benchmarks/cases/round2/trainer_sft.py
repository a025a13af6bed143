"""Symptom: Fine-tuning takes several times longer per step than the model's own passes.
Right answer: A callback runs a full garbage collection after every step. Removing the call
cut the run time and left memory use unchanged.
Kind: pause
Ranks: 0 1
Source: https://github.com/huggingface/peft/pull/2894
"""

import gc
import tempfile
import time

import torch
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments


class TinyLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(100, 16), nn.Linear(16, 100)

    def forward(self, input_ids, labels):
        time.sleep(0.03)
        logits = self.head(self.embed(input_ids))
        loss = nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])
        return {"loss": loss, "logits": logits}


def release_memory():
    gc.collect()  # culprit
    torch.cuda.empty_cache()


class KeepMemoryLow(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        release_memory()  # culprit


torch.manual_seed(0)
examples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(100, (2000, 24))]
with tempfile.TemporaryDirectory() as output_dir:
    arguments = TrainingArguments(
        output_dir,
        max_steps=55,
        per_device_train_batch_size=4,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    Trainer(TinyLM(), arguments, train_dataset=examples, callbacks=[KeepMemoryLow()]).train()
torch.distributed.destroy_process_group()
