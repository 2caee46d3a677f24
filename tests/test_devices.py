"""Without a GPU, a stand-in for one shows that no tensor is left on, or made on, the wrong device."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from support import QUICK, dice
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torchmpam import Atlas, nn
from torchmpam.geometry import remesh
from torchmpam.io.segments import Segment
from torchmpam.metrics import score
from torchmpam.progress import silently
from torchmpam.runs.slices import write_slices
from torchmpam.runs.synthetic import synthetic_anatomy
from torchmpam.segmentation import EvolutionConfig, SegmentationConfig, Stage, evolve
from torchmpam.segmentation.placement import PlacementConfig, place
from torchmpam.training import DataConfig, ScanDataModule, draws, patients
from torchmpam.training.building import Builder
from torchmpam.training.cache import Cache
from torchmpam.training.draws import Draws
from torchmpam.training.objectives import boundary_losses, context_loss

CUDA, CPU = torch.device("cuda"), torch.device("cpu")


def is_there(tensor):
    return tensor.__dict__.get("there", False)


def placed(tensor, there):
    tensor.there = there
    return tensor


class PretendGpu(TorchFunctionMode):
    """Computes on the CPU, but marks the tensors that would be on a GPU, and refuses what CUDA refuses."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        there = any(map(is_there, tensors))
        if there and name == "__get__" and func.__self__.__name__ in ("device", "is_cpu"):
            return CUDA if func.__self__.__name__ == "device" else False
        if name in ("to", "cpu", "as_tensor") and isinstance(args[0], torch.Tensor):
            return self.moved(name, *args, **kwargs)
        if kwargs.get("device") is not None:
            there, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", CPU
        elif name in ("__getitem__", "__setitem__"):  # Indices may stay on the CPU.
            assert is_there(args[0]) or not there, f"{name} of a CPU tensor with GPU tensors"
        elif there and name not in ("__set__", "copy_", "_has_compatible_shallow_copy_type"):
            assert name not in ("numpy", "__array__") or kwargs.get("force"), "NumPy needs a CPU tensor"
            assert all(is_there(each) or not each.ndim for each in tensors), f"{name} mixes devices"
        if name == "__set__":
            placed(args[0], there)
        return tree_map_only(torch.Tensor, lambda each: placed(each, there), func(*args, **kwargs))

    def moved(self, name, tensor, *args, **kwargs):
        there, dtype = is_there(tensor) and name != "cpu", tensor.dtype
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Tensor):
                there, dtype = is_there(value), value.dtype
            elif isinstance(value, torch.dtype):
                dtype = value
            elif isinstance(value, str | torch.device):
                there = torch.device(value).type == "cuda"
        return (
            tensor if (there, dtype) == (is_there(tensor), tensor.dtype) else placed(tensor.to(dtype, copy=True), there)
        )


@pytest.fixture
def gpu(monkeypatch):
    """A real one, if there is one."""
    if torch.cuda.is_available():
        yield torch.empty(0, device=CUDA).device
        return
    generator, parameter = torch.Generator, torch.nn.Parameter.__new__
    monkeypatch.setattr(torch, "Generator", lambda device=None: generator())
    monkeypatch.setattr(
        torch.nn.Parameter,
        "__new__",
        lambda cls, data, *args, **kwargs: placed(parameter(cls, data, *args, **kwargs), is_there(data)),
    )
    monkeypatch.setattr(torch.Tensor, "as_subclass", lambda tensor, _: tensor)  # It would drop the mark.
    with PretendGpu():
        yield CUDA
    draws._table.cache_clear()
    patients._turns.cache_clear()


def test_the_stand_in_refuses_mixed_devices(gpu):
    with pytest.raises((AssertionError, RuntimeError), match="device"):
        torch.ones(2, device=gpu) + torch.ones(2)


def test_segmenting_and_the_energies_stay_on_the_atlases_device(atlas_path, unseen, result, gpu, tmp_path):
    atlas, (scan, truth) = Atlas.load(atlas_path).to(gpu), unseen
    found, other = atlas.segment(scan), remesh(result.surface.to(gpu), 500)
    assert found.mask.data.device == found.surface.vertices.device == gpu
    assert dice(found.mask, result.mask) > 0.999
    assert score(found.labels, truth).dice > 0.96
    write_slices(tmp_path / "case.js", scan, found, {"organ": Segment("organ", 1)}, truth)
    for start in (truth, other):
        assert dice(atlas.segment(scan, start).mask, truth) > 0.96
    for mesh in (other, result.surface):  # The second is on the CPU.
        assert (atlas.shape_prior.energy(mesh) + atlas.appearance_prior.energy(mesh, scan)).device == gpu


def test_several_structures_stay_on_the_atlases_device(demo, gpu):
    scan, truth = synthetic_anatomy(11)
    found = Atlas.load(demo / "anatomy.mpam").to(gpu).segment(scan)
    assert found.labels.data.device == gpu
    assert dice(found.mask, truth) > 0.95


@pytest.fixture(scope="module")
def built(dataset):
    config = replace(QUICK, reference=replace(QUICK.reference, vertices=300))
    return Builder(ScanDataModule(DataConfig(str(dataset), cases=1)), config, Cache(), silently).build()


def losses(atlas, cases, device):
    arguments = 24, QUICK.tuning.augmentation, Draws(0, device)
    boundary = boundary_losses(atlas.appearance_prior, [case.structures[0] for case in cases], *arguments).sum()
    return boundary + context_loss(atlas.context, [case.context for case in cases], *arguments)


def test_tuning_stays_on_the_trainers_device_and_draws_as_on_any_other(built, gpu):
    atlas, cases = deepcopy(built[0]), built[1]
    expected = losses(atlas, cases, CPU)
    loss = losses(atlas.to(gpu), [case.to(gpu) for case in cases], gpu)
    assert (loss.device, loss.item()) == (gpu, pytest.approx(expected.item(), rel=0.01))


def test_refining_and_the_layers_stay_on_the_device(atlas_path, unseen, result, gpu):
    atlas, (scan, truth) = Atlas.load(atlas_path).to(gpu), unseen
    assert dice(atlas.refine(scan, truth).mask, truth) > 0.99
    assert atlas.segment(scan, points=result.surface.vertices[:2]).status == "ok"
    images, mesh = scan.channels[None].float().to(gpu), result.surface.to(gpu)
    stages = [Stage(0, 1, 2.0, vertices=50)]
    outputs = [
        nn.ShapePriorLoss(atlas, stages=stages).to(gpu)(
            truth.channels[None].float().to(gpu) - 0.5, scan.affine, images
        ),
        nn.SegmentationLayer(atlas, stages).to(gpu)(images, scan.affine, mesh).vertices,
        nn.SoftVoxeliser()(mesh, images, scan.affine),
        atlas.shape_prior.posterior(result.surface.vertices[:9], range(9)).sample(2).vertices,
    ]
    assert {output.device for output in outputs} == {gpu}


class Waits(TorchFunctionMode):
    """Counts the calls at which a GPU and its host wait for each other."""

    READS = ("item", "tolist", "__bool__", "__float__", "__int__", "cpu", "numpy", "nonzero", "unique", "equal")
    WRITES = ("tensor", "new_tensor")
    CHECKED = ("linalg_svd", "linalg_eigh", "linalg_solve", "linalg_cholesky", "inverse", "linalg_matrix_exp")

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in (*self.READS, *self.WRITES, *self.CHECKED)
        return func(*args, **kwargs or {})


def test_more_searches_and_generations_wait_no_more_for_the_host(atlas_path, unseen, result):
    def waits(steps):
        atlas = Atlas.load(atlas_path)
        stages = Stage(0, steps, 2.0, vertices=100), Stage(2, steps, 1.0, moves="free", reach=2)
        atlas.config = SegmentationConfig(
            placement=PlacementConfig(steps=steps), evolution=EvolutionConfig(steps), stages=stages
        )
        segmenter, probabilities = atlas.segmenter, unseen[1].with_data(unseen[1].channels.float())
        with torch.no_grad():
            begun = segmenter.begin(unseen[0], {0: result.surface})
            with Waits() as mode:
                place(atlas.arrangement, probabilities, torch.eye(4)[None], atlas.config.placement)
                evolve(atlas.shape_prior, torch.eye(4), lambda points, _: points.sum((-1, -2)), atlas.config.evolution)
                segmenter.advance([begun], stages)
        return mode.count

    assert waits(1) == waits(3) > 0


def test_a_tuning_step_never_waits_for_the_host(built):
    atlas, cases, _ = built
    for mode in (Waits(), Waits()):  # The first step makes each grid's matrix.
        with mode:
            losses(atlas, cases, CPU)
    assert mode.count == 0
