"""Training an atlas with Lightning: building fixes the parameters' shapes, and tuning is an ordinary fit."""

from torchmpam.training.config import AtlasConfig, DataConfig, TuningConfig, UnlabelledConfig
from torchmpam.training.data import ScanDataModule
from torchmpam.training.module import AtlasModule

__all__ = ["AtlasConfig", "AtlasModule", "DataConfig", "ScanDataModule", "TuningConfig", "UnlabelledConfig"]
