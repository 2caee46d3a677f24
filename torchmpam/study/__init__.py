"""Statistics on volumes and on corresponding surfaces: where do subjects differ?"""

from torchmpam.study.design import Design, Variable
from torchmpam.study.inference import Measured, StructureMap, Test, compare_structures

__all__ = ["Design", "Measured", "StructureMap", "Test", "Variable", "compare_structures"]
