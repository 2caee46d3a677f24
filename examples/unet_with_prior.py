"""A MONAI U-Net under Lightning, from one labelled CT scan and the prior's loss on the unlabelled rest.

torchmpam demo && python examples/unet_with_prior.py demo/organ.mpam demo/data
"""

import argparse

import torch
from monai import transforms
from monai.data import CacheDataset, DataLoader
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from pytorch_lightning import LightningModule, Trainer

import torchmpam
from torchmpam.nn import ShapePriorLoss


class Network(LightningModule):
    def __init__(self, atlas: torchmpam.Atlas) -> None:
        super().__init__()
        self.unet = UNet(3, 1, 2, (8, 16, 32), (2, 2), num_res_units=1)
        self.supervised = DiceCELoss(to_onehot_y=True, softmax=True)
        self.prior = ShapePriorLoss(atlas)

    def forward(self, hounsfield: torch.Tensor) -> torch.Tensor:
        return self.unet(hounsfield.clamp(-200, 300) / 100)

    def training_step(self, batch: dict) -> torch.Tensor:
        labelled, unlabelled = batch["labelled"], batch["unlabelled"]["image"]
        loss = self.supervised(self(labelled["image"]), labelled["label"])
        if self.global_step >= self.trainer.max_steps // 3:  # The prior corrects predictions, so it waits for some.
            loss = loss + self.prior(self(unlabelled), images=unlabelled)  # A MetaTensor brings its affines.
        self.log("loss", loss.item(), prog_bar=True, batch_size=len(unlabelled))
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.unet.parameters(), 1e-2)


def patches(cases: list[dict], spacing: float) -> DataLoader:
    keys = list(cases[0])
    steps = [
        transforms.LoadImaged(keys, ensure_channel_first=True),
        transforms.Spacingd(keys, spacing, mode=["bilinear", "nearest"][: len(keys)]),
        transforms.SpatialPadd(keys, 32, mode="edge"),
        transforms.RandSpatialCropSamplesd(keys, 32, num_samples=2),
    ]
    return DataLoader(CacheDataset(cases, transforms.Compose(steps), progress=False), shuffle=True)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("atlas")
parser.add_argument("dataset")
parser.add_argument("--steps", type=int, default=300)
options = parser.parse_args()

atlas = torchmpam.Atlas.load(options.atlas)
first, *others = torchmpam.io.read_dataset(options.dataset).cases
spacing = atlas.shape_prior.radius / 8
loaders = {
    "labelled": patches([{"image": first.images[0], "label": first.label}], spacing),
    "unlabelled": patches([{"image": case.images[0]} for case in others], spacing),
}
trainer = Trainer(max_steps=options.steps, logger=False, enable_checkpointing=False)
trainer.fit(Network(atlas), loaders)
print(f"The last loss was {trainer.callback_metrics['loss']:.3f}")
