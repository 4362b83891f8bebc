"""Transforms that load, convert and rearrange."""

from gpuload.transforms.utility.affines import CopyAffined
from gpuload.transforms.utility.axes import RepeatChannel, RepeatChanneld, SqueezeDim, SqueezeDimd
from gpuload.transforms.utility.channel_first import AddChannel, AddChanneld, EnsureChannelFirst, EnsureChannelFirstd
from gpuload.transforms.utility.items import (
    ConcatItemsd,
    CopyItemsd,
    DeleteItemsd,
    Identity,
    Identityd,
    RandIdentity,
    SelectItemsd,
)
from gpuload.transforms.utility.labels import (
    AsDiscrete,
    AsDiscreted,
    ConvertToMultiChannelBasedOnBratsClasses,
    ConvertToMultiChannelBasedOnBratsClassesd,
    LabelToMask,
    LabelToMaskd,
    MapLabelValue,
    MapLabelValued,
)
from gpuload.transforms.utility.lambdas import Lambda, Lambdad, RandLambda, RandLambdad
from gpuload.transforms.utility.loading import LoadImage, LoadImaged, LoadNifti, LoadNiftid
from gpuload.transforms.utility.metadata import FromMetaTensord, ToMetaTensord
from gpuload.transforms.utility.splitting import EnsureSameShaped, SplitDim, SplitDimd
from gpuload.transforms.utility.types import (
    CastToType,
    CastToTyped,
    EnsureType,
    EnsureTyped,
    ToDevice,
    ToDeviced,
    ToNumpy,
    ToNumpyd,
    ToTensor,
    ToTensord,
)

__all__ = [
    "AddChannel",
    "AddChanneld",
    "AsDiscrete",
    "AsDiscreted",
    "CastToType",
    "CastToTyped",
    "ConcatItemsd",
    "ConvertToMultiChannelBasedOnBratsClasses",
    "ConvertToMultiChannelBasedOnBratsClassesd",
    "CopyAffined",
    "CopyItemsd",
    "DeleteItemsd",
    "EnsureChannelFirst",
    "EnsureChannelFirstd",
    "EnsureSameShaped",
    "EnsureType",
    "EnsureTyped",
    "FromMetaTensord",
    "Identity",
    "Identityd",
    "LabelToMask",
    "LabelToMaskd",
    "Lambda",
    "Lambdad",
    "LoadImage",
    "LoadImaged",
    "LoadNifti",
    "LoadNiftid",
    "MapLabelValue",
    "MapLabelValued",
    "RandIdentity",
    "RandLambda",
    "RandLambdad",
    "RepeatChannel",
    "RepeatChanneld",
    "SelectItemsd",
    "SplitDim",
    "SplitDimd",
    "SqueezeDim",
    "SqueezeDimd",
    "ToDevice",
    "ToDeviced",
    "ToMetaTensord",
    "ToNumpy",
    "ToNumpyd",
    "ToTensor",
    "ToTensord",
]
