"""Without a GPU, a stand-in for one shows that no tensor is left on, or made on, the wrong device."""

from dataclasses import replace

import pytest
import torch
from support import QUICK, dice
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torchmpam import Atlas
from torchmpam.geometry import remesh
from torchmpam.metrics import score
from torchmpam.progress import silently
from torchmpam.runs.organs import label_map
from torchmpam.runs.report import CaseCard
from torchmpam.training import DataConfig, ScanDataModule
from torchmpam.training.building import Builder
from torchmpam.training.cache import Cache
from torchmpam.training.objectives import Draws, boundary_loss, context_loss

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
    generator, parameter = torch.Generator, torch.nn.Parameter.__new__
    monkeypatch.setattr(torch, "Generator", lambda device=None: generator())
    monkeypatch.setattr(
        torch.nn.Parameter,
        "__new__",
        lambda cls, data, *args, **kwargs: placed(parameter(cls, data, *args, **kwargs), is_there(data)),
    )
    with PretendGpu():
        yield CUDA


def test_the_stand_in_refuses_mixed_devices(gpu):
    with pytest.raises(AssertionError, match="mixes devices"):
        torch.ones(2, device=gpu) + torch.ones(2)


def test_segmenting_and_the_energies_stay_on_the_atlases_device(atlas_path, unseen, result, gpu):
    atlas, (scan, truth) = Atlas.load(atlas_path).to(gpu), unseen
    found, other = atlas.segment(scan), remesh(result.surface.to(gpu), 500)
    assert found.mask.data.device == found.surface.vertices.device == gpu
    assert dice(found.mask, result.mask) > 0.999
    assert score(label_map({1: found, 2: found}), truth).dice > 0.96
    assert CaseCard.drawn("case", {}, scan, [found], truth).pictures
    for start in (truth, other):
        assert dice(atlas.segment(scan, start).mask, truth) > 0.96
    assert (atlas.shape_prior.energy(other) + atlas.appearance_prior.energy(other, scan)).device == gpu


def test_building_and_tuning_stay_on_the_trainers_device(dataset, tmp_path, gpu):
    config = replace(QUICK, reference=replace(QUICK.reference, vertices=500))
    atlas, cases = Builder(
        ScanDataModule(DataConfig(str(dataset), cases=2)), config, Cache(tmp_path, gpu), silently
    ).build()
    arguments = cases, 8, config.tuning.augmentation, Draws(0, gpu)
    assert (
        boundary_loss(atlas.appearance_prior, 0, *arguments) + context_loss(atlas.context, *arguments)
    ).device == gpu
    assert {tensor.device for tensor in atlas.state_dict().values()} == {gpu}
