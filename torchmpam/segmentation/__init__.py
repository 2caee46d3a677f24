"""Finding an anatomy in a scan, and fitting its surfaces."""

from torchmpam.segmentation.evolution import EvolutionConfig, evolve
from torchmpam.segmentation.fitting import SegmentationConfig, Stage, run_stages
from torchmpam.segmentation.minimiser import minimise

__all__ = ["EvolutionConfig", "SegmentationConfig", "Stage", "evolve", "minimise", "run_stages"]
