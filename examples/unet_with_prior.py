"""A MONAI U-Net under Lightning, from a few labelled scans, an atlas of those, and a folder of unlabelled ones.

    torchmpam demo && python examples/unet_with_prior.py demo/anatomy.mpam demo/anatomy demo/anatomy/imagesTs

For your own data, change the constants below. For MR, normalise each scan instead, and leave `hounsfield` out.
"""

import argparse

import torch
from monai import transforms
from monai.data import CacheDataset, DataLoader
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from pytorch_lightning import LightningModule, Trainer

import torchmpam
from torchmpam.nn import RandAtlasWarpd, ShapePriorLoss

WINDOW, SPACING, PATCH = (-175, 250), 5.0, 32  # HU, mm and voxels.


class Network(LightningModule):
    def __init__(self, atlas: torchmpam.Atlas) -> None:
        super().__init__()
        self.unet = UNet(3, 1, 1 + max(atlas.values.values()), (8, 16, 32), (2, 2), num_res_units=1)
        self.supervised = DiceCELoss(to_onehot_y=True, softmax=True)
        self.prior = ShapePriorLoss(atlas, hounsfield=WINDOW)

    def training_step(self, batch: dict) -> torch.Tensor:
        labelled, unlabelled = batch["labelled"], batch["unlabelled"]["image"]
        loss = self.supervised(self.unet(labelled["image"]), labelled["label"])
        if self.global_step >= self.trainer.max_steps // 3:  # The prior corrects predictions, so it waits for some.
            loss = loss + self.prior(self.unet(unlabelled), images=unlabelled) / 2  # A MetaTensor brings its affines.
        self.log("loss", loss.item(), prog_bar=True, batch_size=len(unlabelled))
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.unet.parameters(), 1e-2)


def patches(cases: list[dict], *augmentations: object) -> DataLoader:
    keys = list(cases[0])
    steps = [
        transforms.LoadImaged(keys, ensure_channel_first=True),
        transforms.Spacingd(keys, SPACING, mode=["bilinear", "nearest"][: len(keys)]),
        transforms.ScaleIntensityRanged("image", *WINDOW, 0, 1, clip=True),
        transforms.SpatialPadd(keys, PATCH, mode="edge"),
        *augmentations,
        transforms.RandSpatialCropSamplesd(keys, PATCH, num_samples=2),
    ]
    return DataLoader(CacheDataset(cases, transforms.Compose(steps), progress=False), shuffle=True)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
for name in ("atlas", "dataset", "unlabelled"):
    parser.add_argument(name)
parser.add_argument("--steps", type=int, default=300)
options = parser.parse_args()

atlas = torchmpam.Atlas.load(options.atlas)
cases, scans = torchmpam.io.read_dataset(options.dataset).cases, torchmpam.io.find_cases([options.unlabelled]).values()
loaders = {
    "labelled": patches([{"image": each.images[0], "label": each.label} for each in cases], RandAtlasWarpd(atlas)),
    "unlabelled": patches([{"image": files[0]} for files in scans]),
}
trainer = Trainer(max_steps=options.steps, logger=False, enable_checkpointing=False)
trainer.fit(Network(atlas), loaders)
print(f"The last loss was {trainer.callback_metrics['loss']:.3f}")
