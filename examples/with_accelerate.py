"""Accelerate, which leaves sharded loaders as they are: they split themselves, and are saved like any other state.

accelerate launch examples/with_accelerate.py checkpoint
"""

import sys

import torch
import toy_task
from accelerate import Accelerator

import gpuload

accelerator = Accelerator()
training = gpuload.wrap(toy_task.training_loader(), shard=True, seed=0, device=accelerator.device)
validation = gpuload.wrap(toy_task.validation_loader(), shard="exact", device=accelerator.device)

model = toy_task.network()
model, optimizer, training = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.1), training)
accelerator.register_for_checkpointing(training)
for _ in range(5):
    for batch in training:
        optimizer.zero_grad()
        accelerator.backward(toy_task.loss(model(batch["image"]), batch["label"]))
        optimizer.step()
accelerator.save_state(sys.argv[1])

# The ranks' shares may differ in length, so they add up once, after the loop.
network = accelerator.unwrap_model(model)
with torch.no_grad():
    total = sum(float(toy_task.loss(network(batch["image"]), batch["label"])) for batch in validation)
total = accelerator.reduce(torch.tensor(total, device=accelerator.device), "sum")
accelerator.print(f"validation loss {total / len(validation.dataset):.3f}")

# The model keeps the process group's threads alive, and on the CPU they can abort Python as it exits.
model, optimizer = accelerator.free_memory(model, optimizer)
accelerator.end_training()
