"""Segmenting from a PyTorch3D mesh, with an energy term of one's own that is written for PyTorch3D.

torchmpam demo && python examples/pytorch3d_fit.py demo/organ.mpam demo/data/imagesTs/case6_0000.nii.gz
"""

import argparse

import torch
from pytorch3d.structures import Meshes

import torchmpam
from torchmpam.geometry import remesh
from torchmpam.priors import MeshesLoss

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("atlas")
parser.add_argument("scan")
options = parser.parse_args()

atlas, scan = torchmpam.Atlas.load(options.atlas), torchmpam.read_volume(options.scan)
rough = remesh(atlas.segment(scan).surface, 300)  # Stands for a mesh network's output, of any topology.
start = Meshes([rough.vertices + 3], [rough.faces])
floor = rough.vertices[:, 2].min() + 10


def below_the_cut(meshes: Meshes) -> torch.Tensor:
    """The organ's lowest 10 mm are known to have been removed. Any of ``pytorch3d.loss`` would serve here too."""
    return (floor - meshes.verts_packed()[:, 2]).relu().square().sum()


result = atlas.segment(scan, start, terms=[MeshesLoss(below_the_cut)])
lowest = result.surface.verts_packed()[:, 2].min()
print(f"The {type(result.surface).__name__} has {result.volume_ml:.0f} ml, and passes the cut by {floor - lowest:.1f}")
