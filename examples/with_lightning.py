"""Lightning: fit, validate and resume, on one device or several.

python examples/with_lightning.py checkpoints --devices 2
"""

import argparse

import lightning
import torch
import toy_task

import gpuload


class Segmenter(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = toy_task.network()

    def training_step(self, batch):
        return toy_task.loss(self.network(batch["image"]), batch["label"])

    def validation_step(self, batch):
        loss = toy_task.loss(self.network(batch["image"]), batch["label"])
        self.log("loss", float(loss), batch_size=len(batch["image"]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


def loaders():
    # Both arguments are optional. With shard, each rank caches only its share. The seed makes resuming exact.
    training = gpuload.wrap(toy_task.training_loader(), shard=True, seed=0)
    return training, gpuload.wrap(toy_task.validation_loader(), shard=True)


def trainer(folder, **options):
    return lightning.Trainer(default_root_dir=folder, logger=False, enable_progress_bar=False, **options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--resume", metavar="CHECKPOINT")
    options = parser.parse_args()

    model, (training, validation) = Segmenter(), loaders()
    fitter = trainer(options.folder, devices=options.devices, max_epochs=5)
    fitter.fit(model, training, validation, ckpt_path=options.resume)
    fitter.print(f"validation loss {fitter.validate(model, validation, verbose=False)[0]['loss']:.3f}")

    # On the CPU, Lightning leaves the process group's threads running, and they can abort Python as it exits.
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
