import math

import nibabel as nib
import numpy as np
import pytest
import torch

from torchmpam import InputError, Volume, write_volume
from torchmpam.runs.evaluation import evaluate, mean_scores, pair_cases

GRID = Volume(torch.zeros(30, 26, 22), torch.diag(torch.tensor([1.0, 1.5, 2.0, 1.0])))
DEPTH = 11.1 - (GRID.points() - torch.tensor([15.0, 19, 21])).norm(dim=-1)
ORGAN = DEPTH > 0


def scores(folder, predictions, references, labels=()):
    for kind, cases in {"predicted": predictions, "true": references}.items():
        (folder / kind).mkdir(exist_ok=True)
        for name, values in cases.items():
            nib.save(nib.Nifti1Image(values.float().numpy(), GRID.affine.numpy()), folder / kind / f"{name}.nii")
    return {row.case: row.scores for row in evaluate(pair_cases(folder / "predicted", folder / "true", labels))}


@pytest.mark.parametrize(
    "values",
    [
        ORGAN,
        255 * ORGAN,
        DEPTH,
        DEPTH.sigmoid(),
        (255 * DEPTH.sigmoid()).round(),
        torch.stack([-DEPTH, DEPTH], -1),
        torch.stack([-DEPTH, DEPTH, DEPTH - 9], -1).softmax(-1),
    ],
    ids=["mask", "255", "logit", "probability", "bytes", "logits", "softmax"],
)
def test_a_perfect_prediction_scores_one_however_it_is_saved(tmp_path, values):
    assert scores(tmp_path, {"a": values}, {"a": ORGAN}, ["1"])["a"].dice == 1


def test_nnunets_probabilities_are_read(tmp_path):
    write_volume(GRID.with_data(ORGAN), tmp_path / "a.nii.gz")
    np.savez_compressed(tmp_path / "a.npz", probabilities=torch.stack([-DEPTH, DEPTH]).softmax(0).permute(0, 3, 2, 1))
    assert evaluate(pair_cases(tmp_path / "a.npz", tmp_path / "a.nii.gz"))[0].scores.dice == 1


def test_another_label_is_not_taken_for_the_chosen_one(tmp_path):
    assert scores(tmp_path, {"a": 2 * ORGAN}, {"a": ORGAN}, ["1"])["a"].dice == 0
    found = scores(tmp_path, {"a": 2 * ORGAN, "b": ORGAN}, {"a": 2 * ORGAN, "b": 2 * ORGAN}, ["2"])
    assert (found["a"].dice, found["b"].dice) == (1, 0)


def test_an_ambiguous_prediction_stops_the_run(tmp_path):
    with pytest.raises(InputError, match="logits or signed distances"):
        scores(tmp_path, {"a": -DEPTH}, {"a": ORGAN})


def test_an_empty_reference_counts_only_if_something_was_predicted(tmp_path):
    empty = torch.zeros_like(ORGAN)
    found = scores(tmp_path, {"a": ORGAN, "b": empty, "c": ORGAN}, {"a": ORGAN, "b": empty, "c": empty})
    assert math.isnan(found["b"].dice)
    assert (found["c"].dice, mean_scores(found.values()).dice) == (0, 0.5)
