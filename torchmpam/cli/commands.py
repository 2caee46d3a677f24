"""What each command does and prints. Each imports only what it needs, since Lightning is slow to load."""

import sys
from argparse import Namespace
from dataclasses import fields, replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from torchmpam.errors import InputError, listed
from torchmpam.progress import with_progress

if TYPE_CHECKING:
    from torchmpam.runs.evaluation import Row
    from torchmpam.runs.jobs import TrainingJob


def demo(options: Namespace) -> int:
    from torchmpam.runs.demo import run_demo

    _print_scores(run_demo(options.out, with_progress))
    print(f"Open {options.out / 'report.html'} to see the results.")
    return 0


def train(options: Namespace) -> int:
    from torchmpam.runs.atlases import slug

    job = replace(_job(options, options.config), out=options.out)
    job = replace(job, resume=job.resume or options.resume, overwrite=job.overwrite or options.overwrite)
    if options.separate:  # Its --out is a folder.
        name = slug(str(job.data.labels[0])) if len(job.data.labels) == 1 else "anatomy"
        job = replace(job, out=str(Path(job.out, f"{name}.mpam")))
    return run_training(job)


def run_training(job: TrainingJob) -> int:
    from torchmpam.runs import training

    atlas = training.train(job, with_progress)
    if not training.is_first_rank():
        return 0
    if scores := atlas.summary.validation:
        means = [("mean", fmean(scores.values()))] * (len(scores) > 1)
        _print_table(
            [["structure", "validation Dice"], *([name, f"{each:.3f}"] for name, each in [*scores.items(), *means])]
        )
    learned = f"{len(atlas.structures)} structure(s) from {atlas.summary.cases} scan(s)"
    learned += f" and {atlas.summary.unlabelled} unlabelled" * bool(job.data.unlabelled)
    print(f"{job.out} is ready, with {learned}. Logs and checkpoints are in {job.out}.run.")
    return 0


def segment(options: Namespace) -> int:
    from torchmpam.runs.inputs import SegmentingJob
    from torchmpam.runs.report import worth_correcting
    from torchmpam.runs.segmenting import segment_scans

    job = SegmentingJob(**_given(options, SegmentingJob))
    cards = segment_scans(job, with_progress)
    records = {card.name: card.record for card in cards}
    is_named, rows = any("organs" in record for record in records.values()), []
    for name, record in records.items():
        for structure, each in record.get("organs", {"": record}).items():
            verdict = each["status"], f"{each['confidence']:.2f}", f"{each['volume_ml']:.1f}", "yes" * each["truncated"]
            rows.append([name, *[structure] * is_named, *verdict])
    _print_table([["case", *["structure"] * is_named, "status", "confidence", "ml", "truncated"], *rows])
    if len(suggested := worth_correcting(cards)) > 1:
        print(f"Least confident, so correct these first: {', '.join(suggested)}.")
    when = " once the last shard has ended" * (job.shard[1] > 1)
    print(f"Open {job.out / 'report.html'} to see the results{when}.")
    for name, record in records.items():
        if "reason" in record:
            print(f"warning: {name}: {record['reason']}", file=sys.stderr)
    errors = [record["error"] for record in records.values() if record["status"] == "error"]
    for error in errors:
        print(f"error: {error}", file=sys.stderr)
    return 1 if errors else 0


refine = segment


def export(options: Namespace) -> int:
    from torchmpam.runs.export import ExportJob, export

    done = export(ExportJob(**_given(options, ExportJob)), with_progress)
    print(f"Wrote {len(done.taken)} case(s) to {options.out}.")
    reason = "not accepted" if options.decisions else "not ok"
    kinds = {
        "Corrected": done.corrected,
        "With structures to ignore": done.partly,
        f"Left out, {reason}": done.left_out,
    }
    for kind, names in kinds.items():
        if names:
            print(f"{kind} ({len(names)}): {listed(names)}")
    return 0


def compare(options: Namespace) -> int:
    from torchmpam.runs.study import StudyJob, run_study

    study = run_study(StudyJob(**_given(options, StudyJob)), with_progress)
    rows = [
        [each.structure, each.measure, f"{each.effect:.3g} {each.unit}", f"{each.p:.4f}", f"{each.p_corrected:.4f}"]
        for each in study.tests
    ]
    print(study.question)
    _print_table([["structure", "measure", "effect", "p", "corrected"], *rows])
    for (group, why, done), names in study.notes_by_group().items():
        print(f"{group + ': ' if group else ''}{why}, {done} ({len(names)}): {listed(names)}")
    print(f"Open {options.out / 'compare.html'} to see the maps.")
    return 0


def shapes(options: Namespace) -> int:
    from torchmpam.runs.shapes import ShapesJob, learn_shape_model

    job = ShapesJob(**_given(options, ShapesJob))
    if options.config:
        atlas = _configured(options.config).atlas
        job = replace(job, reference=atlas.reference, shape=atlas.shape)
    model = learn_shape_model(job, with_progress)
    print(
        f"Wrote a model of {len(model.mean)} points and {len(model.modes)} learned modes, and its tables, to {job.out}."
    )
    return 0


def evaluate(options: Namespace) -> int:
    from torchmpam.io.files import check_outputs
    from torchmpam.runs import evaluation

    pairs = evaluation.pair_cases(
        options.predictions, options.references, options.labels, options.orientation, options.separate
    )
    if options.out:
        inputs = [Path(path) for masks in (pairs.predictions, pairs.references) for path in masks.files.values()]
        check_outputs([options.out], inputs, options.overwrite)
    scores = evaluation.evaluate(pairs, options.tolerance, with_progress)
    _print_scores(scores, options.tolerance)
    if missing := pairs.missing:
        print(f"warning: counted as empty, having no prediction: {', '.join(missing)}", file=sys.stderr)
    if options.out:
        evaluation.write_scores(options.out, scores, options.tolerance)
    return 0


def crossval(options: Namespace) -> int:
    from torchmpam.runs.comparison import mean_and_deviation, structures_of
    from torchmpam.runs.crossval import CrossValidation, cross_validate

    jobs = {Path(path).stem: _job(options, [path]) for path in options.config}
    if len(jobs) < len(options.config):
        raise InputError("two configs have one file name, by which the tables would call both; rename one")
    settings = options.out, options.folds, options.true_pose, options.shard, options.overwrite
    outcomes = cross_validate(CrossValidation(jobs or {"default": _job(options, [])}, *settings), with_progress)
    if outcomes is None:
        print("This shard is done. The last one to end writes the tables.")
    else:
        _print_metrics(["config", *["structure"] * bool(structures_of(outcomes))], mean_and_deviation(outcomes))
        print(f"Started {'from the true pose' if options.true_pose else 'automatically'}. See {options.out}.")
    return 0


def inspect(options: Namespace) -> int:
    from torchmpam.atlas import Atlas
    from torchmpam.io.files import check_outputs
    from torchmpam.runs.atlases import atlas_files
    from torchmpam.runs.inspection import summarise, write_inspection

    atlases, is_folder = {path: Atlas.load(path) for path in atlas_files(options.atlas)}, options.atlas.is_dir()
    pages = {path: options.out / f"{path.stem if is_folder else 'atlas'}.html" for path in atlases if options.out}
    check_outputs(pages.values(), atlases, options.overwrite)
    for path, atlas in atlases.items():
        tables = [{"File": str(path)}] * is_folder + summarise(atlas)
        print(*("\n".join(f"{name + ':':<28}{value}" for name, value in each.items()) for each in tables), sep="\n\n")
        if path in pages:
            write_inspection(atlas, pages[path])
            print(f"Open {pages[path]} to see its modes.")
    return 0


def _given(options: Namespace, settings: Any) -> dict[str, Any]:
    """The options that are fields of a dataclass."""
    return {field.name: getattr(options, field.name) for field in fields(settings) if field.name in options}


def _configured(configs: list[str]) -> TrainingJob:
    from torchmpam.runs.jobs import TrainingJob, parse_job

    return parse_job([word for path in configs for word in ("--config", path)]) if configs else TrainingJob()


def _job(options: Namespace, configs: list[str]) -> TrainingJob:
    """The config files' job, with the command's own data options on top."""
    job = _configured(configs)
    given = _given(options, job.data)
    given |= {"labels": tuple(options.labels) or None, "separate": options.separate or None}
    return replace(job, data=replace(job.data, **{name: value for name, value in given.items() if value is not None}))


def _print_scores(rows: list[Row], tolerance: float | None = None) -> None:
    from torchmpam.runs.evaluation import MEAN, mean_rows, scored

    means, lines = mean_rows(rows), []
    for row in means:
        averaged = (
            means[:-1]
            if row is means[-1] and len(means) > 1
            else (each for each in rows if each.structure == row.structure)
        )
        lines.append(row._replace(case=f"{MEAN} of {len(scored(each.scores for each in averaged))}"))
    kinds = ["case", "structure"][: 1 + (len(means) > 1)]
    _print_metrics(
        kinds,
        [[*(row.case, row.structure)[: len(kinds)], *(f"{value:.3f}" for value in row.scores)] for row in rows + lines],
        tolerance,
    )


def _print_metrics(kinds: list[str], rows: list[list[str]], tolerance: float | None = None) -> None:
    from torchmpam.metrics import TOLERANCE, convention

    _print_table([[*kinds, "Dice", "surface Dice", "VOE", "SRVD", "ASSD", "RMSD", "HD95", "MSD"], *rows])
    print(convention(TOLERANCE if tolerance is None else tolerance))


def _print_table(rows: list[list[str]]) -> None:
    """Plain text that is never wrapped or cut, so that scripts can read it too."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        print(name.ljust(first), *(cell.rjust(width) for cell, width in zip(cells, widths, strict=True)), sep="  ")
