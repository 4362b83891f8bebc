"""MONAI's SupervisedTrainer and SupervisedEvaluator, which need pytorch-ignite.

python examples/with_supervised_trainer.py
"""

import torch
import toy_task
from ignite.metrics import Loss
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.handlers import ValidationHandler

import gpuload

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
training, validation = gpuload.wrap(toy_task.training_loader()), gpuload.wrap(toy_task.validation_loader())

model = toy_task.network().to(device)
metric = Loss(toy_task.loss, lambda output: (output["pred"], output["label"]))
evaluator = SupervisedEvaluator(device, validation, model, key_val_metric={"loss": metric}, decollate=False)
optimizer, handlers = torch.optim.Adam(model.parameters(), 0.1), [ValidationHandler(1, evaluator)]
SupervisedTrainer(device, 5, training, model, optimizer, toy_task.loss, train_handlers=handlers).run()
print(f"validation loss {evaluator.state.metrics['loss']:.3f}")
