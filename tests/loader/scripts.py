"""Small training scripts, put together from parts, that can run with and without `wrap`.

Every sample has an `image` that only deterministic steps touch, an `id`, and a `draw` that a random step shifts.
"""

import collections
import os

import monai.data as D
import monai.transforms as M
import numpy as np
import torch
from torch.utils import data as torch_data

from tests.support import numpy, save_nifti, volume
from tests.wrapping import form_of

COUNT = 6


def scan(seed):
    return volume((4, 5, 3), seed)


def samples(folder, in_files):
    images = [save_nifti(folder / f"{i}.nii", scan(i)) if in_files else scan(i)[None] for i in range(COUNT)]
    return [{"image": image, "draw": torch.zeros(1, 1, 1), "id": i} for i, image in enumerate(images)]


def unreadable(item):
    return {**item, "image": item["image"] + (os.getpid() > 0)}


def recipe(in_files, own_step):
    load = [M.LoadImaged("image", ensure_channel_first=True)] * in_files
    fixed = [M.ShiftIntensityd("image", 1), M.RandFlipd("image", 1.0, 0)]
    return M.Compose([*load, *fixed, *[unreadable] * own_step, M.RandShiftIntensityd("draw", 1.0, prob=1.0)])


class Own(torch_data.Dataset):
    def __init__(self, data, transform):
        self.data, self.transform = data, transform

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.transform(self.data[index])


def cached(rate):
    return lambda data, make: D.CacheDataset(data, make(), cache_rate=rate, progress=False)


DATASETS = {
    "plain": lambda data, make: D.Dataset(data, make()),
    "cached": cached(1),
    "half cached": cached(0.5),
    "not cached": cached(0),
    "subset": lambda data, make: torch_data.Subset(D.Dataset(data, make()), [5, 3, 4, 0, 2, 1]),
    "two recipes": lambda data, make: D.Dataset(data[:2], make()) + D.Dataset(data[2:], make()),
    "own": lambda data, make: Own(data, make()),
}


class Curriculum(torch_data.Sampler):
    """The loop moves it on."""

    level = 0

    def __len__(self):
        return 3 * COUNT

    def __iter__(self):
        return ((self.level + position % 2) % COUNT for position in range(len(self)))


class OneBuffer:
    def __len__(self):
        return 4

    def __iter__(self):
        pool, random = np.arange(COUNT), np.random.default_rng(0)
        for _ in range(len(self)):
            random.shuffle(pool)
            yield pool[:2]


def own_generator():
    return torch.Generator().manual_seed(1)


ORDERS = {
    "in order": lambda: {"batch_size": 4},
    "one by one": lambda: {"batch_size": None},
    "whole batches": lambda: {"batch_size": 4, "drop_last": True},
    "shuffled": lambda: {"batch_size": 2, "shuffle": True},
    "listed": lambda: {"batch_size": 2, "sampler": [3, 3, -1, 0]},
    "weighted": lambda: {
        "batch_size": 2,
        "sampler": torch_data.WeightedRandomSampler(range(COUNT), 5, True, own_generator()),
    },
    "distributed": lambda: {"batch_size": 2, "sampler": torch_data.DistributedSampler(range(COUNT), 2, 1)},
    "curriculum": lambda: {"batch_size": 2, "sampler": Curriculum()},
    "one buffer": lambda: {"batch_sampler": OneBuffer()},
}

Batch = collections.namedtuple("Batch", "values names")


def in_order_of_keys(items):
    return collections.OrderedDict(sorted((D.list_data_collate(items) if isinstance(items, list) else items).items()))


COLLATES = {
    "monai": dict,
    "own": lambda: {"collate_fn": in_order_of_keys},
    "named": lambda: {"collate_fn": lambda items: Batch(in_order_of_keys(items), "a name")},
}


def first_part(dataset):
    while not hasattr(dataset, "transform"):
        dataset = dataset.dataset if hasattr(dataset, "indices") else dataset.datasets[0]
    return dataset


def rewrite_an_image(loader, turn):
    image = first_part(loader.dataset).data[1]["image"]
    if isinstance(image, str):
        save_nifti(image, scan(100 + turn))
    else:
        image += 1


def relabel(loader, turn):
    first_part(loader.dataset).data[0]["id"] = 100 + turn


def stop_flipping(loader, turn):
    [flip] = [step for step in first_part(loader.dataset).transform.transforms if isinstance(step, M.RandFlipd)]
    flip.prob = float(turn % 2)


def reseed(loader, turn):
    first_part(loader.dataset).transform.set_random_state(7)


def reorder(loader, turn):
    if hasattr(loader.dataset, "indices"):
        loader.dataset.indices = loader.dataset.indices[::-1]


def set_epoch(loader, turn):
    if isinstance(loader.sampler, torch_data.DistributedSampler):
        loader.sampler.set_epoch(turn // 2 + 3)


def move_on(loader, turn):
    if isinstance(loader.sampler, Curriculum):
        loader.sampler.level += 1
    elif isinstance(loader.sampler, list):
        loader.sampler[-1:] = [turn % COUNT] * (1 + (len(loader.sampler) < 7))


def seed_torch(loader, turn):
    torch.manual_seed(3)


BETWEEN_EPOCHS = {
    f.__name__: f for f in (rewrite_an_image, relabel, stop_flipping, reseed, reorder, set_epoch, seed_torch)
}
WITHIN_EPOCHS = {f.__name__: f for f in (stop_flipping, move_on)}


def plain_loop(loader, before_epoch, after_batch):
    for epoch in range(3):
        before_epoch(epoch)
        for batch in loader:
            after_batch(epoch, batch)


def impatient_loop(loader, before_epoch, after_batch):
    for epoch in range(3):
        before_epoch(epoch)
        after_batch(epoch, next(iter(loader)))


def ignite_engine(loader, before_epoch, after_batch):
    from ignite.engine import Engine, Events

    engine = Engine(lambda engine, batch: after_batch(engine.state.epoch - 1, batch))
    engine.add_event_handler(Events.EPOCH_STARTED, lambda: before_epoch(engine.state.epoch - 1))
    engine.run(loader, max_epochs=3)


def lightning_trainer(loader, before_epoch, after_batch):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def on_train_epoch_end(self):
            before_epoch(self.current_epoch + 1)

        def training_step(self, batch):
            after_batch(self.current_epoch, batch)
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    before_epoch(0)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    lightning.Trainer(max_epochs=3, accelerator="cpu", **quiet).fit(Module(), loader)


def under_accelerate(loader, before_epoch, after_batch):
    from accelerate import Accelerator

    plain_loop(Accelerator(cpu=True).prepare(loader), before_epoch, after_batch)


TRAINERS = {f.__name__: f for f in (plain_loop, impatient_loop, ignite_engine, lightning_trainer, under_accelerate)}


def observed(loader, trainer, between=(), within=()):
    """What the loop saw in each epoch: the form of each batch, each sample's id and image, and the draws."""
    epochs = collections.defaultdict(lambda: ([], [], []))

    def before_epoch(epoch):
        for change in between:
            change(loader, epoch)

    def after_batch(epoch, batch):
        forms, rows, draws = epochs[epoch]
        forms.append((type(batch), form_of(batch)))
        values = getattr(batch, "values", batch) if isinstance(batch, tuple) else batch
        ids = np.ravel(numpy(values["id"])).tolist()
        rows += zip(ids, numpy(values["image"]).reshape(len(ids), -1).round(4).tolist(), strict=True)
        draws += np.ravel(numpy(values["draw"])).tolist()
        for change in within:
            change(loader, len(forms))

    trainer(loader, before_epoch, after_batch)
    return list(epochs.values())


def repeats(values):
    """For each value, where it first came."""
    return [values.index(value) for value in values]
