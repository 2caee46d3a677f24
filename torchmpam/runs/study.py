"""A study: from a folder of results and a table of subjects to tests, maps and a page."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torchmpam.errors import InputError, listed
from torchmpam.geometry.surface import Surface, stacked
from torchmpam.io import surfaces
from torchmpam.io.files import AnyPath
from torchmpam.io.organ import plain
from torchmpam.progress import ForEach, silently
from torchmpam.runs.folder import Entry, OutputFolder
from torchmpam.runs.results import Result, read_results
from torchmpam.runs.subjects import Subjects
from torchmpam.study import Design, Measured, StructureMap, Test, compare_structures

_ENTRY, _LEFT_OUT, _KEPT = "study", "left out", "kept"
_LEAST_PERMUTATIONS, _MOST_PERMUTATIONS = 99, 200_000


@dataclass(frozen=True)
class StudyJob:
    results: Path
    """A folder that ``segment`` or ``refine`` wrote."""
    table: Path
    """A CSV with a row for each case."""
    by: str
    """The column to test: two groups, several, or a number."""
    adjust: Sequence[str] = ()
    """The covariates' columns."""
    out: Path | None = None
    only: Sequence[str] = ()
    """Each is ``COLUMN=VALUE,VALUE``: the rows to use. For ``by``, the first value is the baseline."""
    categorical: Sequence[str] = ()
    """The columns whose numbers stand for groups."""
    subject: str | None = None
    """The column that says whose each case is; by default, one called subject, patient or participant."""
    remove_size: bool = False
    leave_out: Sequence[str] = ("truncated",)
    """Whether ``doubtful`` results are left out, unless accepted; and ``truncated`` ones, unless most are."""
    decisions: Path | None = None
    permutations: int = 5000
    seed: int = 0
    overwrite: bool = False


class Note(NamedTuple):
    """A case, or one structure of it, that is not plainly part of the tests."""

    group: str
    case: str
    structure: str
    why: str
    done: str


@dataclass
class Study:
    job: StudyJob
    design: Design
    measured: list[Measured] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    tests: list[Test] = field(default_factory=list)
    maps: list[StructureMap] = field(default_factory=list)

    @property
    def question(self) -> str:
        by, subjects = self.design.by, len(self.design.subjects.unique())
        groups = [f"{name} ({int((by.values == n).sum())})" for n, name in enumerate(by.levels)]
        repeats = "compared within" if self.design.is_paired else "averaged within"
        return (
            f"By {by.name}, {f'in the groups {listed(groups)}' if groups else 'as a number'}: {len(by.values)} cases"
            + f", {repeats} {subjects} subjects" * (subjects < len(by.values))
            + f", adjusted for {listed([each.name for each in self.design.adjust])}" * bool(self.design.adjust)
            + "."
        )

    def notes_by_group(self) -> dict[tuple[str, str, str], list[str]]:
        """The names for each group, cause and consequence."""
        grouped = defaultdict(list)
        for note in sorted(self.notes):
            grouped[note.group, note.why, note.done].append(" ".join(filter(None, (note.case, note.structure))))
        return dict(sorted(grouped.items()))


def compare(results: AnyPath, table: AnyPath, by: str, adjust: Sequence[str] = (), **options: Any) -> Study:
    """Test where structures differ with a table's column. The ``options`` are the fields of :class:`StudyJob`."""
    paths: dict[str, Any] = {name: Path(options[name]) for name in ("out", "decisions") if options.get(name)}
    adjust = [adjust] if isinstance(adjust, str) else adjust
    return run_study(StudyJob(Path(results), Path(table), by, adjust, **options | paths))


def run_study(job: StudyJob, for_each: ForEach = silently) -> Study:
    """The outputs are written, all at once, if the job has an ``out``."""
    from torchmpam.runs import study_page

    if not _LEAST_PERMUTATIONS <= job.permutations <= _MOST_PERMUTATIONS:
        raise InputError(f"permutations must be from {_LEAST_PERMUTATIONS} to {_MOST_PERMUTATIONS}")
    results = read_results(job.results, job.decisions)
    if job.out:
        OutputFolder(job.out).check({_ENTRY: study_page.OUTPUTS}, job.overwrite, [job.table])
    study, cases, groups = _designed(job, results)
    if len({origin.atlas for case in cases if (origin := results[case].card.origin)}) > 1:
        raise _other_atlases(job.results)
    for name in dict.fromkeys(name for case in cases for name in results[case].card.structures):
        measured = _measured(study, name, [results[case] for case in cases], groups)
        try:
            study.design.model(measured.has_surface)
            study.measured.append(measured)
        except InputError as error:
            study.notes.append(Note("", "", name, str(error).partition(";")[0], "not tested"))
    if not study.measured:
        raise InputError(f"no structure can be tested: {study.notes[-1].why}; see --leave-out")
    arguments = job.permutations, job.seed, job.remove_size, for_each
    study.tests, study.maps = compare_structures(study.design, study.measured, *arguments)
    if job.out:
        with OutputFolder(job.out).replacing(Entry(_ENTRY), job.overwrite) as stage:
            study_page.write_study(stage, study)
    return study


def _designed(job: StudyJob, results: Mapping[str, Result]) -> tuple[Study, list[str], dict[str, str]]:
    """The study, its cases, and the group under which each case is listed."""
    if malformed := [each for each in job.only if "=" not in each]:
        raise InputError(f"--only takes COLUMN=VALUE, got {malformed[0]!r}")
    only = {
        name: [v.strip() for v in values.split(",")] for name, _, values in (each.partition("=") for each in job.only)
    }
    table = Subjects.read(job.table, results, [job.by, *job.adjust, *only], job.subject)
    for name, values in only.items():
        held = {(table.cell(case, table.column(name)) or "").casefold() for case in table.rows}
        if unknown := [value for value in values if value.casefold() not in held]:
            raise InputError(f"{job.table}: no row has {name} {unknown[0]!r}; there are {listed(sorted(held))}")

    def cause(case: str) -> str | None:
        if case not in table.rows:
            return "not in the table"
        for name, values in only.items():
            if (table.cell(case, table.column(name)) or "").casefold() not in map(str.casefold, values):
                return "not chosen"
        if case not in results or results[case].card.record["status"] == "error":
            return "has no result"
        needed = [*map(table.column, [job.by, *job.adjust]), *[table.subject] * (table.subject is not None)]
        return next((f"has no {table.header[k]}" for k in needed if k is not None and not table.cell(case, k)), None)

    causes = {case: cause(case) for case in sorted({*results, *table.rows})}
    cases, categorical = [case for case, why in causes.items() if not why], set(map(plain, job.categorical))
    order = {plain(name): values for name, values in only.items()}
    by, *adjust = (
        table.variable(name, cases, order.get(plain(name), ()), plain(name) in categorical)
        for name in (job.by, *job.adjust)
    )
    owners = [case if table.subject is None else plain(table.cell(case, table.subject) or "") for case in cases]
    numbers = {owner: number for number, owner in enumerate(dict.fromkeys(owners))}
    design = Design(by, adjust, torch.tensor([numbers[owner] for owner in owners], dtype=torch.long))
    design.model()
    spelled = {level.casefold(): level for level in by.levels}
    cells = {case: table.cell(case, table.column(job.by)) or "" for case in table.rows if by.levels}
    groups = {case: spelled.get(cell.casefold(), cell) for case, cell in cells.items()}
    notes = [Note(groups.get(case, ""), case, "", why, _LEFT_OUT) for case, why in causes.items() if why]
    return Study(job, design, notes=notes), cases, groups


def _measured(study: Study, name: str, results: Sequence[Result], groups: Mapping[str, str]) -> Measured:
    volumes, meshes = torch.full((len(results),), torch.nan, dtype=torch.float64), list[Path | None]()
    # Where most are cut, as a short-axis stack cuts the heart, that is how the structure is scanned.
    cut = [each.card.structures.get(name, {}).get("truncated", False) for each in results]
    leave_out = set(study.job.leave_out) - ({"truncated"} if 2 * sum(cut) > len(cut) else set())
    for index, result in enumerate(results):
        case, record = result.card.name, result.card.structures.get(name)
        stem = f"{case}.{name}" if "organs" in result.card.record else case
        paths = (result.folder / "meshes" / f"{stem}{suffix}" for suffix in surfaces.SUFFIXES)
        mesh, notes = next(filter(Path.exists, paths), None), list[tuple[str, str]]()
        volume = record["volume_ml"] if record else 0.0
        corrected = result.corrected_volumes.get(name, volume)
        if is_corrected := abs(corrected - volume) > 6e-4:
            volume, mesh = corrected, None
            notes.append(("corrected in place", "volume kept, shape left out" if volume else _LEFT_OUT))
        elif not record or record["status"] == "not_found":
            notes.append(("not_found", _LEFT_OUT))
        elif result.decision(name) is False:
            notes.append(("rejected in review", _LEFT_OUT))
        elif not mesh:
            notes.append(("has no mesh", "volume kept, shape left out"))
        for flag, holds in (
            ("doubtful", record and record["status"] == "doubtful"),
            ("truncated", record and record["truncated"]),
        ):
            is_out = flag in leave_out and not (flag == "doubtful" and (is_corrected or result.decision(name)))
            notes += [(flag, _LEFT_OUT if is_out else _KEPT)] * bool(holds)
        is_out = any(done == _LEFT_OUT for _, done in notes)
        study.notes += [
            Note(groups.get(case, ""), case, name, why, _LEFT_OUT if is_out else done) for why, done in notes
        ]
        volumes[index] = torch.nan if is_out else volume
        meshes.append(None if is_out else mesh)
    has_surface = torch.tensor([mesh is not None for mesh in meshes])
    return Measured(name, volumes, has_surface, partial(_corresponding, list(filter(None, meshes))))


def _corresponding(paths: Sequence[Path]) -> Surface:
    first, *others = (surfaces.read_written_surface(path) for path in paths)
    for path, other in zip(paths[1:], others, strict=True):
        if not other.corresponds_to(first):
            raise _other_atlases(path)
    return stacked([first, *others])


def _other_atlases(path: Path) -> InputError:
    return InputError(f"{path}: meshes from different atlases do not correspond; segment all the scans with one atlas")
