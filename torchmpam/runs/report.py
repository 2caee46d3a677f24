"""``report.html``: one self-contained page with pictures of every case."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import torch

from torchmpam.atlas import Segmentation
from torchmpam.geometry.volume import Volume
from torchmpam.io.files import write_text
from torchmpam.runs import pictures
from torchmpam.runs.pictures import Picture

# The uncertainty that is painted red, in organ radii.
_RED = 0.12


@dataclass(frozen=True)
class CaseCard:
    """One case's part of the report."""

    name: str
    record: dict[str, Any]
    """Its entry in ``results.json``."""
    pictures: Sequence[Picture] = ()
    red_mm: float | None = None

    @classmethod
    def drawn(
        cls,
        name: str,
        record: dict[str, Any],
        scan: Volume,
        result: Segmentation,
        reference: Volume | None,
    ) -> CaseCard:
        """Three planes through what was found, or through the whole scan if nothing was, and the surfaces."""
        found = [(each.surface, own) for each in result.structures.values() if (own := each.uncertainty) is not None]
        points = (torch.cat([surface.vertices for surface, _ in found]) if found else scan.corners).cpu().float()
        low, high = points.aminmax(dim=0)
        width = float((high - low).max()) * (1.4 if found else 1.0)
        masks = [] if reference is None else [("reference", reference)]
        masks.append(("result", result.labels))
        grey, views = scan.with_data(scan.channels[0]), (pictures.AXIAL, pictures.CORONAL, pictures.SAGITTAL)
        drawn = [pictures.slice_picture(grey, masks, view, points.mean(0), width) for view in views]
        if not found:
            return cls(name, record, drawn)
        red = _RED * max(float(surface.radius()) for surface, _ in found)
        red = max(red, 2.5 * float(scan.spacing.min()))
        painted = [(surface, pictures.heat(uncertainty / red)) for surface, uncertainty in found]
        drawn += [pictures.surface_picture(painted, view) for view in (pictures.FRONT, pictures.BACK)]
        return cls(name, record, drawn, red)


def write_report(path: Path, cards: Sequence[CaseCard]) -> None:
    write_page(path, "report.html", cards=cards)


def write_page(path: Path, template: str, **values: Any) -> None:
    """Fill in a template. All text is escaped."""
    pages = jinja2.Environment(loader=jinja2.PackageLoader("torchmpam.runs"), autoescape=True, trim_blocks=True)
    write_text(path, pages.get_template(template).render(size=pictures.SIZE, **values))
