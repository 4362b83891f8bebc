"""Turns the user's own functions into kernels, where all that they do is arithmetic on images.

TorchDynamo reads a function (`dynamo`). Its graph is followed with symbolic tensors (`graph`), which gives formulas
(`translation`). Those are compared with the function itself on one sample (`checking`), and then serve every sample
that passes Dynamo's guards (`translations`). `step` puts them into a trace, and `recipe` puts the steps into a recipe.
"""

from gpuload.transforms.fusing.recipe import Functions
from gpuload.transforms.fusing.step import Fused

__all__ = ["Functions", "Fused"]
