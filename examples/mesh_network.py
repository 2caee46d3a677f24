"""A network that predicts a mesh through the decoder, trained on CT by a Dice loss through the soft voxeliser.

torchmpam demo && python examples/mesh_network.py demo/organ.mpam demo/data
"""

import argparse

import torch
from torch import nn

import torchmpam
from torchmpam.nn import ShapeDecoder, SoftVoxeliser

SIZE, COEFFICIENTS = 32, 40

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("atlas")
parser.add_argument("dataset")
parser.add_argument("--steps", type=int, default=100)
options = parser.parse_args()
torch.manual_seed(0)

# Each case is cut to a cube of five organ radii, which holds the organ somewhat off its middle.
atlas, cubes, affines, middles = torchmpam.Atlas.load(options.atlas), [], [], []
radius = atlas.shape_prior.radius
for case in torchmpam.io.read_dataset(options.dataset).cases:
    scan, label = torchmpam.read_volume(case.images), torchmpam.io.read_mask(case.label).to(torch.float32)
    middles.append(label.points()[label.data > 0].mean(0) + 0.25 * radius * torch.randn(3))
    affines.append(torch.diag(torch.tensor([5 * radius / SIZE] * 3 + [1])))
    affines[-1][:3, 3] = middles[-1] - 2.5 * radius
    points = torchmpam.Volume(torch.zeros(SIZE, SIZE, SIZE), affines[-1]).points()
    cubes.append(torch.stack([scan.sample(points).clamp(-200, 300) / 100, label.sample(points)]))
(images, labels), affines, middles = torch.stack(cubes).chunk(2, 1), torch.stack(affines), torch.stack(middles)

layers = [layer for a, b in ((1, 8), (8, 16), (16, 16)) for layer in (nn.Conv3d(a, b, 4, 2, 1), nn.SiLU())]
encoder = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * (SIZE // 8) ** 3, 7 + COEFFICIENTS))
nn.init.zeros_(encoder[-1].weight)
decoder, voxeliser = ShapeDecoder(atlas), SoftVoxeliser()
optimiser, history = torch.optim.Adam(encoder.parameters(), 1e-3), []
for _ in range(options.steps):
    pose, coefficients = encoder(images).split([7, COEFFICIENTS], 1)
    occupancy = voxeliser(decoder(pose, coefficients, middles), images, affines)
    dice = 2 * (occupancy * labels).sum() / (occupancy + labels).sum()
    optimiser.zero_grad()
    (1 - dice + 1e-3 * coefficients.square().mean()).backward()
    optimiser.step()
    history.append(dice.item())
print(f"Soft Dice on the training cases went from {history[0]:.3f} to {history[-1]:.3f}")
