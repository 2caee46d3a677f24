import csv
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from support import QUICK, config_file

from torchmpam.cli import main
from torchmpam.runs import crossval
from torchmpam.runs.comparison import paired_difference


def test_the_interval_matches_scipys_paired_test():
    first, second = np.random.default_rng(0).normal(size=(2, 9))
    assert paired_difference(first, second)[1:] == pytest.approx(stats.ttest_rel(second, first).confidence_interval())


@pytest.mark.slow
def test_shards_add_up_to_a_run_that_holds_cases_out_and_is_not_done_twice(dataset, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    trained_on, fit = [], crossval.fit

    def recording_fit(job, data, *rest):
        trained_on.append([case.name for case in data.cases])
        return fit(job, data, *rest)

    monkeypatch.setattr(crossval, "fit", recording_fit)
    for name, steps in (("raw", 1), ("tuned", 100)):
        config_file(tmp_path / f"{name}.yaml", replace(QUICK, tuning=replace(QUICK.tuning, steps=steps, cases=2)))
    command = f"crossval {dataset} --cases 2 --folds loo --true-pose --out cv --config raw.yaml tuned.yaml".split()
    assert main([*command, "--shard", "1/2"]) == 0
    assert not (tmp_path / "cv/summary.csv").exists()
    assert main([*command, "--shard", "2/2"]) == main(command) == 0
    assert trained_on == [["case2"], ["case2"], ["case1"], ["case1"]]
    assert len(list(tmp_path.glob("cv/cache/cluster_case*"))) == 2

    def table(name):
        return list(csv.DictReader((tmp_path / "cv" / name).read_text(encoding="utf-8").splitlines()))

    dice = {
        name: np.mean([float(row["dice"]) for row in table("cases.csv") if row["config"] == name])
        for name in ("raw", "tuned")
    }
    assert dice["tuned"] > max(dice["raw"], 0.9)
    assert float(table("differences.csv")[0]["mean"]) == pytest.approx(dice["tuned"] - dice["raw"])
    assert table("summary.csv")[1]["dice"].startswith(f"{dice['tuned']:.3f} ±")

    assert main([word for word in command if word != "--true-pose"]) == 1
    assert "exists already" in capsys.readouterr().err
    assert main([*json.loads((tmp_path / "cv/manifest.json").read_text())["repeat_with"][1:], "--shard", "3/4"]) == 0
    again, first = ((tmp_path / name / "work/tuned/fold-0.json").read_text() for name in ("repeat", "cv"))
    if torch.cuda.is_available():  # A GPU adds in no fixed order.
        again, first = (json.loads(each, parse_float=lambda text: round(float(text), 3)) for each in (again, first))
    assert again == first
