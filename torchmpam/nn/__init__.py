"""The priors as losses and layers for networks. Each takes batches, and computes in float32 or better."""

from torchmpam.nn.common import to_meshes
from torchmpam.nn.layers import SegmentationLayer, ShapeDecoder, SoftVoxeliser
from torchmpam.nn.mesh_losses import AppearanceLoss, ShapeLoss
from torchmpam.nn.transforms import RandAtlasWarpd
from torchmpam.nn.voxel_loss import ShapePriorLoss

__all__ = [
    "AppearanceLoss",
    "RandAtlasWarpd",
    "SegmentationLayer",
    "ShapeDecoder",
    "ShapeLoss",
    "ShapePriorLoss",
    "SoftVoxeliser",
    "to_meshes",
]
