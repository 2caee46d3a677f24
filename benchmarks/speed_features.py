"""The rows of speed.py for whole features. Commands are timed as whole processes, and choose their own device."""

import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F
from common import OUT, SHARED, TASKS
from timing import Timing, command, held_out, timing

from torchmpam import Atlas, Volume, nn, read_volume, write_surface, write_volume
from torchmpam.geometry import remesh
from torchmpam.geometry.resampling import downsample, resample_mask

ATLASES = {"liver": OUT / "liver-5-0/atlas.mpam", "hippocampus": OUT / "hippocampus-5-0/atlas.mpam"}
ABDOMEN = OUT / "abdomen-4-0/atlas.mpam"
CLINICAL = (512, 512, 120)


def segmenting(device: str) -> Iterator[Timing]:
    scan, rows = held_out("liver", size=CLINICAL)[0].to(device), []
    for name, path in (("the liver", ATLASES["liver"]), ("13 organs", ABDOMEN)):
        atlas = Atlas.load(path).to(device)
        rows.append(timing(f"`Atlas.segment`, {name}, 512 x 512 x 120", lambda a=atlas: a.segment(scan), 2))
    from monai.inferers import sliding_window_inference
    from monai.networks.nets import DynUNet

    strides = [1, 2, 2, 2, 2]
    network = DynUNet(3, 1, 14, [3] * 5, strides, strides[1:], filters=[32, 64, 128, 256, 320]).to(device).eval()
    size = (torch.tensor(scan.shape) * scan.spacing / 3).round().long().tolist()
    image = F.interpolate(scan.data[None, None].float(), size, mode="trilinear")
    with torch.no_grad():
        peer = timing("", lambda: sliding_window_inference(image, (112, 112, 128), 1, network), 1 + scan.data.is_cuda)
    for ours in rows:
        ours.peer, ours.peer_seconds, ours.note = "DynUNet", peer.seconds, f"the peer's scan is {size} at 3 mm"
        yield ours


def small(device: str) -> Iterator[Timing]:
    atlas, scan = Atlas.load(ATLASES["hippocampus"]).to(device), held_out("hippocampus")[0].to(device)
    yield timing("`Atlas.segment`, one hippocampus", lambda: atlas.segment(scan))


def operations(device: str) -> Iterator[Timing]:
    """The profiler's count of ATen's operations, views included, less those that another one calls."""
    atlas, scan = Atlas.load(ABDOMEN).to(device), held_out("liver", size=CLINICAL)[0].to(device)
    with torch.profiler.profile() as profile:
        ours = timing("`Atlas.segment`, 13 organs, under the profiler", lambda: atlas.segment(scan), 1)
    called = [each for each in profile.events() if each.name.startswith("aten::")]
    count = sum(not (each.cpu_parent and each.cpu_parent.name.startswith("aten::")) for each in called)
    ours.note = f"{count:,} operations"
    yield ours


def hardest(device: str) -> Iterator[Timing]:
    atlas, paths = Atlas.load(ABDOMEN).to(device), sorted(TASKS["abdomen"].folder.glob("imagesTs/*.nii*"))
    scans = (read_volume(path).to(device) for path in paths)
    times = [timing("`Atlas.segment`, 13 organs, the slowest test scan", partial(atlas.segment, s), 1) for s in scans]
    ours = max(times, key=lambda each: each.seconds)
    ours.note = f"{ours.seconds / median(each.seconds for each in times):.2f} times the median"
    yield ours


def prior_loss(device: str) -> Iterator[Timing]:
    """Forward and backward on a patch at 2 mm, beside one step of a U-Net."""
    from monai.networks.nets import UNet

    scan = downsample(held_out("liver")[0], 2.0)
    labels = resample_mask(read_volume(min(TASKS["abdomen"].folder.glob("labelsTs/*.nii*"))), scan)
    first = (labels.data.nonzero().float().mean(0).long() - 48).clamp_min(0).minimum(torch.tensor(scan.shape) - 96)
    scan, labels = (each.crop(first.tolist(), (first + 96).tolist()).to(device) for each in (scan, labels))
    logits = (8.0 * F.one_hot(labels.data.long(), 14)).movedim(-1, 0)[None].contiguous().requires_grad_()
    loss, images = nn.ShapePriorLoss(Atlas.load(ABDOMEN)).to(device), scan.channels[None]
    ours = timing("`ShapePriorLoss`, 13 organs, 96³", lambda: loss(logits, scan.affine, images).backward(), 2)
    network = UNet(3, 1, 14, (32, 64, 128, 256), (2, 2, 2), num_res_units=2).to(device)
    ours.beside("a U-Net's step", lambda: F.cross_entropy(network(images), labels.data.long()[None]).backward(), 2)
    yield ours


def study(device: str) -> Iterator[Timing]:
    """Noisy copies of an atlas's mean shapes."""
    shapes = [each.shape_prior.reference for each in Atlas.load(ABDOMEN).structures]
    shapes, records, rows = [*shapes, shapes[0]], {}, ["case,group,age"]
    with tempfile.TemporaryDirectory() as name:
        for case in range(500):
            record = {"status": "ok", "confidence": 1.0, "truncated": False, "volume_ml": float(100 + torch.randn(()))}
            records[case] = record | {"organs": {f"s{n}": record | {"label": n + 1} for n in range(len(shapes))}}
            rows.append(f"{case},{'ab'[case % 2]},{float(50 + 10 * torch.randn(())):.1f}")
            for n, shape in enumerate(shapes):
                noisy = shape.with_vertices(shape.vertices + 0.3 * torch.randn_like(shape.vertices))
                write_surface(noisy, Path(name, f"meshes/{case}.s{n}.ply"))
        Path(name, "results.json").write_text(json.dumps(records))
        Path(name, "table.csv").write_text("\n".join(rows))
        options = "--table", Path(name, "table.csv"), "--by", "group", "--adjust", "age", "--out", Path(name, "out")
        yield command("`compare`, 500 subjects, 14 structures, 5,000 permutations", "compare", name, *options)


def batches(device: str) -> Iterator[Timing]:
    for organ in ATLASES:
        atlas, scans = Atlas.load(ATLASES[organ]), [held_out(organ, index)[0] for index in range(8)]
        expected, scans = atlas.segment(scans[0]).surface.vertices, [scan.to(device) for scan in scans]
        torch.set_float32_matmul_precision("high")
        atlas.to(device)
        ours = timing(f"`Atlas.segment_batch`, 8 scans, {organ}", lambda a=atlas, s=scans: a.segment_batch(s), 2)
        gap = (ours.result[0].surface.vertices.cpu() - expected).norm(dim=1).mean()
        ours.note = f"{gap:.3f} mm from one scan alone on the CPU"
        yield ours


def layers(device: str) -> Iterator[Timing]:
    """Forward and backward, on one hippocampus at 1 mm and one liver at 3 mm."""
    for organ in reversed(ATLASES):
        atlas, (scan, mask) = Atlas.load(ATLASES[organ]).to(device), held_out(organ)
        scan, mask = (downsample(each.to(device), 3.0 if organ == "liver" else 1.0) for each in (scan, mask))
        yield from _layers(organ, atlas, scan, mask)


def _layers(organ: str, atlas: Atlas, scan: Volume, mask: Volume) -> Iterator[Timing]:
    mesh, image, affine = atlas.segment(scan).surface, scan.channels[None], scan.affine
    other, logits = remesh(mesh, 2562), (8 * mask.channels[None] - 4).requires_grad_()
    for each in (mesh, other):
        each.vertices.requires_grad_()
    calls = {
        "`ShapePriorLoss`": (nn.ShapePriorLoss(atlas), logits, affine),
        "`ShapePriorLoss` with images": (nn.ShapePriorLoss(atlas), logits, affine, image),
        "`ShapeLoss`": (nn.ShapeLoss(atlas), mesh),
        "`ShapeLoss`, another topology": (nn.ShapeLoss(atlas), other),
        "`AppearanceLoss`": (nn.AppearanceLoss(atlas), mesh, image, affine),
        "`SoftVoxeliser`": (nn.SoftVoxeliser(), mesh, image, affine),
        "`SegmentationLayer`": (nn.SegmentationLayer(atlas), image.clone().requires_grad_(), affine, mesh),
    }
    for name, (layer, *inputs) in calls.items():

        def both_ways(layer: torch.nn.Module = layer, inputs: list = inputs) -> None:
            output = layer(*inputs)
            getattr(output, "vertices", output).sum().backward()

        yield timing(f"{name}, {organ}", both_ways, 2)


def commands(device: str) -> Iterator[Timing]:
    liver, folder = ATLASES["liver"], TASKS["liver"].folder
    with tempfile.TemporaryDirectory() as name:
        scratch, scans, labels = Path(name), folder / "imagesTs", folder / "labelsTs"
        out = "--overwrite", "--out", scratch / "out"
        small = min(TASKS["hippocampus"].folder.glob("imagesTs/*.nii*"))
        yield command("`--help`", "--help")
        yield command("`segment`, one hippocampus", "segment", ATLASES["hippocampus"], small, *out)
        yield command("`refine`, 8 livers", "refine", liver, scans, labels, "--label", 1, *out)
        yield command("`segment`, 8 livers", "segment", liver, scans, "--out", scratch / "livers")
        yield command("`evaluate`, 8 livers", "evaluate", scratch / "livers", labels, "--label", 1)
        yield command("`inspect`", "inspect", liver, *out)
        for size in (CLINICAL, (512, 512, 1200)):
            scan = held_out("liver", size=size)[0]
            write_volume(scan, scratch / "scan.nii")
            ours = command(f"`segment`, {' x '.join(map(str, size))}", "segment", liver, scratch / "scan.nii", *out)
            ours.note = f"the voxels are {scan.data.nbytes / 1e9:.2f} GB"
            yield ours


def shapes(device: str) -> Iterator[Timing]:
    folder, out = SHARED / "data/kidney-shapes", OUT / "kidney-shapes"
    yield command("`shapes`, 55 kidneys", "shapes", folder, "--mirror", "*_R", "--out", out, "--overwrite")


ROWS = (segmenting, small, operations, hardest, prior_loss, study, batches, layers, commands)
SLOW_ROWS = (shapes,)
