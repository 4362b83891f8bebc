"""DistributedDataParallel, where each rank caches only its own share.

torchrun --nproc-per-node 2 examples/ddp.py
"""

import os

import torch
import torch.distributed as dist
import toy_task

import gpuload

has_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpu else torch.device("cpu")
if has_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if has_gpu else "gloo")

training = gpuload.wrap(toy_task.training_loader(), shard=True)
validation = gpuload.wrap(toy_task.validation_loader())

model = torch.nn.parallel.DistributedDataParallel(toy_task.network().to(device))
optimizer = torch.optim.Adam(model.parameters(), 0.1)
for _ in range(5):
    for batch in training:
        optimizer.zero_grad()
        toy_task.loss(model(batch["image"]), batch["label"]).backward()
        optimizer.step()
    if dist.get_rank() == 0:
        with torch.no_grad():
            losses = [float(toy_task.loss(model.module(batch["image"]), batch["label"])) for batch in validation]
        print(f"validation loss {sum(losses) / len(losses):.3f}")

del model  # It keeps the process group's threads alive, and on the CPU they can abort Python as it exits.
dist.destroy_process_group()
