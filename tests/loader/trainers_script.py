"""What each of two ranks reads under each trainer, with and without `wrap`, for test_rebuilt.py."""

import json
import logging
import sys
from functools import partial
from pathlib import Path

import lightning
import monai.data as D
import monai.transforms as M
import torch
import torch.distributed as dist
from accelerate import Accelerator
from ignite.engine import Events
from monai.engines import SupervisedTrainer
from torch.utils import data as torch_data

import gpuload

SAMPLES = [{"image": torch.zeros(1, 2, 2), "label": torch.zeros(1, 2, 2), "id": index} for index in range(7)]
ORDERS = {
    "in order": dict,
    "shuffled": lambda: {"shuffle": True},
    "weighted": lambda: {"sampler": torch_data.WeightedRandomSampler(range(1, 8), 10)},
    "weighted, with a worker": lambda: {"sampler": torch_data.WeightedRandomSampler(range(1, 8), 10), "num_workers": 1},
    "distributed": lambda: {"sampler": torch_data.DistributedSampler(SAMPLES)},
    "listed": lambda: {"sampler": [6, 6, 0, 1, 2, 5]},
}
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def training_step(self, batch):
        self.seen.append(batch["id"].tolist())
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def two_epochs(loader):
    return [batch["id"].tolist() for _ in range(2) for batch in loader]


def under_lightning(make, in_hook=False):
    module = Module()
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", devices=2, strategy="ddp", **QUIET)
    if in_hook:
        module.train_dataloader = make
    trainer.fit(module, None if in_hook else make())
    return module.seen


def under_monai(make):
    network, seen = torch.nn.Conv2d(1, 1, 1), []
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    trainer = SupervisedTrainer("cpu", 2, make(), network, optimizer, torch.nn.MSELoss(), decollate=False)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: seen.append(trainer.state.batch["id"].tolist()))
    trainer.run()
    return seen


logging.disable(logging.INFO)
dist.init_process_group("gloo")
fabric, accelerator = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp"), Accelerator(cpu=True)
fabric.launch()
TRAINERS = {
    "Lightning": under_lightning,
    "Lightning's hook": partial(under_lightning, in_hook=True),
    "Fabric": lambda make: two_epochs(fabric.setup_dataloaders(make())),
    "Accelerate": lambda make: two_epochs(accelerator.prepare(make())),
    "MONAI": under_monai,
}


def run(trainer, order, wrap):
    made = []

    def make():
        dataset = D.Dataset(SAMPLES, M.Compose([M.RandFlipd("image")]))
        made.append(wrap(D.DataLoader(dataset, batch_size=2, **order())))
        return made[-1]

    torch.manual_seed(0)
    seen = trainer(make)
    stats = made[0].cache.stats() if isinstance(made[0], gpuload.DataLoader) else None
    return {"ids": seen, "fused": stats and stats.vram_hits + stats.host_hits + stats.misses}


def prepared_first(wrap):
    def trainer(make):
        loader = wrap(accelerator.prepare(make()))
        trainer.loader = loader
        return two_epochs(loader)

    seen = run(trainer, ORDERS["shuffled"], lambda loader: loader)
    stats = trainer.loader.cache.stats() if wrap is gpuload.wrap else None
    return seen | {"fused": stats and stats.host_hits + stats.misses}


wraps = (lambda loader: loader, gpuload.wrap)
results = {
    f"{name}, {kind}": [run(trainer, order, wrap) for wrap in wraps]
    for name, trainer in TRAINERS.items()
    for kind, order in ORDERS.items()
}
results["wrapped after Accelerate"] = [prepared_first(wrap) for wrap in wraps]
sharded = {
    name: run(trainer, ORDERS["shuffled"], partial(gpuload.wrap, shard=True)) for name, trainer in TRAINERS.items()
}
(Path(sys.argv[1]) / f"{dist.get_rank()}.json").write_text(json.dumps({"compared": results, "sharded": sharded}))
dist.barrier()
dist.destroy_process_group()
