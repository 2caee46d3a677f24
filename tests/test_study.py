import json
import shutil

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from scipy import stats
from support import bean, pose, run, table

import torchmpam
from torchmpam import InputError, write_surface
from torchmpam.study import Design, Measured, Variable, compare_structures
from torchmpam.study.permutation import permuted, shuffles

SHAPE = bean(2)
BUMP = (-(SHAPE.vertices - SHAPE.vertices[5]).square().sum(1) / (2 * 8**2)).exp()


def groups(count, levels=2):
    return Variable("group", torch.arange(count) % levels, "abc"[:levels])


def subjects(heights):
    """Each with its own noise and pose."""
    noise = SHAPE.topology.smoothed(torch.randn(len(heights), len(BUMP), 1))
    poses = torch.stack([pose((0.2 * torch.randn(3)).tolist(), (30 * torch.randn(3)).tolist()) for _ in heights])
    return SHAPE.with_vertices(SHAPE.vertices + (heights[..., None] + noise) * SHAPE.normals()).transformed(poses)


def measured(surfaces):
    return Measured(
        "bean",
        surfaces.volume().double() / 1000,
        torch.ones(len(surfaces.vertices), dtype=torch.bool),
        lambda: surfaces,
    )


@pytest.mark.parametrize("by", [groups(24), groups(24, 3), Variable("age", torch.linspace(20, 80, 24).square())])
def test_f_the_effect_and_its_interval_are_statsmodels(by):
    weight, y = Variable("weight", 70 + 10 * torch.randn(24).double()), torch.randn(24, 1).double()
    model = Design(by, [weight], torch.arange(24)).model()
    fit = sm.OLS(y.numpy(), sm.add_constant(torch.cat([weight.columns(), by.columns()], 1).numpy())).fit()
    theirs, residuals = fit.f_test(np.eye(len(fit.params))[2:]), model.residuals(y)
    null = permuted(model, residuals, shuffles(4000, 24, 0)).highest
    assert float(null[0]) == pytest.approx(theirs.fvalue, rel=1e-4)
    assert float((null >= null[0]).double().mean()) == pytest.approx(theirs.pvalue, abs=0.04)
    if len(by.levels) < 3:
        _, size, margin = model.effects(residuals)
        assert [float(size - margin), float(size + margin)] == pytest.approx(fit.conf_int()[2])


def test_each_permutation_is_freedman_and_lanes():
    by, age, y, keys = (
        groups(10),
        Variable("age", torch.randn(10).double()),
        torch.randn(10, 1).double(),
        shuffles(5, 10, 0),
    )
    model, reduced = (
        Design(by, [age], torch.arange(10)).model(),
        sm.OLS(y.numpy(), sm.add_constant(age.columns().numpy())).fit(),
    )
    full = sm.add_constant(torch.cat([age.columns(), by.columns()], 1).numpy())
    naive = [
        sm.OLS(reduced.fittedvalues + reduced.resid[row.argsort().argsort()], full).fit().tvalues[2] ** 2
        for row in keys
    ]
    assert permuted(model, model.residuals(y), keys).highest.tolist() == pytest.approx(naive, rel=1e-4)


def test_a_subjects_cases_are_paired_or_averaged():
    y, owners = torch.randn(16, 1).double(), torch.arange(16) // 2
    paired, averaged = (Design(by, [], owners).model() for by in (groups(16), Variable("group", owners % 2, "ab")))
    means = y.view(8, 2).mean(1)
    for model, theirs in (
        (paired, stats.ttest_rel(y[::2, 0], y[1::2, 0])),
        (averaged, stats.ttest_ind(means[::2], means[1::2])),
    ):
        null = permuted(model, model.residuals(y), shuffles(999, 16, 0)).highest
        assert float(null[0]) == pytest.approx(theirs.statistic**2, rel=1e-4)
        assert len(null.round(decimals=3).unique()) <= 2**7 + 9


@pytest.mark.parametrize("has_covariate", [False, True])
@pytest.mark.slow
def test_one_random_grouping_in_twenty_shows_anything(has_covariate):
    age, false = torch.randn(24).double(), 0
    structures = [measured(subjects(3 * has_covariate * age[:, None].float() * BUMP))]
    for seed in range(500):
        by = Variable("group", (has_covariate * age + torch.randn(24)).argsort().argsort() // 12, "ab")
        design = Design(by, [Variable("age", age)] * has_covariate, torch.arange(24))
        false += any(test.p_corrected < 0.05 for test in compare_structures(design, structures, 200, seed)[0])
    assert 15 <= false <= 35


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Odd cases have a 2 mm bump."""
    torch.manual_seed(0)
    folder, records, rows = tmp_path_factory.mktemp("cohort"), {}, ["case,group,age"]
    for n, vertices in enumerate(subjects(2 * (torch.arange(30) % 2)[:, None] * BUMP).vertices):
        status = {0: "not_found", 1: "doubtful"}.get(n, "ok")
        volume = float(SHAPE.with_vertices(vertices).volume()) / 1000
        records[f"{n:03}"] = {"status": status, "confidence": 0.9, "truncated": n == 2, "volume_ml": volume}
        write_surface(SHAPE.with_vertices(vertices), folder / f"meshes/{n:03}.ply")
        rows += [f"{n:03},{('control', '=<i>ill')[n % 2]},{40.5 + n * 7 % 13}"] * (n != 3)
    (folder / "results.json").write_text(json.dumps(records))
    (folder / "subjects.csv").write_text("\n".join([*rows, "099,control,50"]))
    return folder


def test_a_bump_is_found_where_it_was_planted_and_every_odd_case_is_listed(cohort, tmp_path):
    import vtk
    from vtk.util.numpy_support import vtk_to_numpy

    (tmp_path / "decisions.csv").write_text("case,structure,decision\n004,,reject\n")
    options = (
        "--by",
        "group",
        "--adjust",
        "age",
        "--only",
        "group=control,=<i>ill",
        "--decisions",
        tmp_path / "decisions.csv",
    )
    assert run("compare", cohort, "--table", cohort / "subjects.csv", *options, "--out", tmp_path) == 0
    _, shape, peak = table(tmp_path / "tests.csv")
    assert float(shape["p_corrected"]) < 0.01 and float(peak["low"]) < 2 < float(peak["high"]) + 0.3
    reader = vtk.vtkPolyDataReader(file_name=str(tmp_path / "meshes/organ.vtk"))
    reader.Update()
    effect, p = (vtk_to_numpy(reader.GetOutput().GetPointData().GetArray(name)) for name in ("effect", "p_corrected"))
    assert effect.argmax() == 5 and p[5] < 0.01 and BUMP[p < 0.05].min() > 0.1
    assert {row["case"]: (row["why"], row["done"]) for row in table(tmp_path / "cases.csv")} == {
        "000": ("not_found", "left out"),
        "001": ("doubtful", "kept"),
        "002": ("truncated", "left out"),
        "003": ("not in the table", "left out"),
        "004": ("rejected in review", "left out"),
        "099": ("has no result", "left out"),
    }
    assert peak["contrast"].startswith("'=") and "<i>" not in (tmp_path / "compare.html").read_text(encoding="utf-8")


def test_a_structure_that_most_scans_cut_is_still_compared(cohort, tmp_path):
    folder = shutil.copytree(cohort, tmp_path / "cut")
    records = json.loads((folder / "results.json").read_text())
    (folder / "results.json").write_text(
        json.dumps({k: each | {"truncated": k > "005"} for k, each in records.items()})
    )
    study = torchmpam.compare(folder, folder / "subjects.csv", "group", permutations=199)
    assert [note.done for note in study.notes if note.why == "truncated"] == ["kept"] * 24
    assert int(study.measured[0].has_surface.sum()) == 28


def test_a_table_from_a_spreadsheet_gives_the_same(cohort, tmp_path):
    lines = (cohort / "subjects.csv").read_text().replace(",", ";").replace(".", ",").splitlines()
    lines = [
        "Our study;;",
        "",
        "ID;Group ;AGE",
        *(
            line.lstrip("0").replace("control", "Control", n % 3) if n else "0" + line[3:]
            for n, line in enumerate(lines[1:])
        ),
        ";;",
    ]
    (tmp_path / "saved.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    clean, saved = (
        torchmpam.compare(cohort, path, "group", ["age"], permutations=199)
        for path in (cohort / "subjects.csv", tmp_path / "saved.csv")
    )
    assert [test[:5] for test in saved.tests] == [test[:5] for test in clean.tests]


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        (lambda n: f"site {n % 2}", "group is confounded with other"),
        (lambda n: "54 y" if n == 7 else n, "line 9: other is '54 y', among numbers"),
        (lambda n: f'"1,{n:03}"', "a comma may mean either"),
    ],
)
def test_a_covariate_that_cannot_be_used_is_refused(cohort, tmp_path, column, cause):
    (tmp_path / "t.csv").write_text("case,group,other\n" + "".join(f"{n:03},{n % 2},{column(n)}\n" for n in range(30)))
    with pytest.raises(InputError, match=cause):
        torchmpam.compare(cohort, tmp_path / "t.csv", "group", ["other"])


def test_a_group_of_one_and_another_atlases_mesh_are_refused(cohort, tmp_path):
    (tmp_path / "t.csv").write_text(
        "case,group\n" + "".join(f"{n:03},{'rare' if n == 9 else 'usual'}\n" for n in range(30))
    )
    with pytest.raises(InputError, match="only one subject in rare"):
        torchmpam.compare(cohort, tmp_path / "t.csv", "group")
    write_surface(bean(1), (mixed := cohort.copy(tmp_path / "mixed")) / "meshes/009.ply")
    with pytest.raises(InputError, match="different atlases"):
        torchmpam.compare(mixed, cohort / "subjects.csv", "group")
