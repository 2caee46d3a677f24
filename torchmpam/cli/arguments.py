"""The commands' arguments."""

from argparse import ArgumentParser
from pathlib import Path


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="torchmpam", description="Learn an anatomy from a few labelled scans, and segment it in new ones."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> ArgumentParser:
        return commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")

    demo = command("demo", "train, segment and score on synthetic scans")
    demo.add_argument("--out", type=Path, default=Path("demo"), metavar="DIR", help="default: demo")

    train = command("train", "learn an atlas from labelled scans")
    _add_dataset(train)
    train.add_argument("--out", required=True, metavar="FILE", help="the atlas to write, such as liver.mpam")
    train.add_argument("--config", action="append", default=[], metavar="FILE", help="YAML settings; later files win")
    train.add_argument("--separate", action="store_true", help="each --label is a structure, and --out is a folder")
    train.add_argument(
        "--validation", type=count_or_path, metavar="N_OR_DATASET", help="score the last N cases, or others, unseen"
    )
    train.add_argument("--resume", action="store_true", help="go on from an interrupted training's last checkpoint")

    segment = command("segment", "find the structures in scans")
    segment.add_argument("atlas", type=Path, help="an atlas, or a folder of atlases for one label map")
    segment.add_argument("scans", type=Path, nargs="+", metavar="SCAN_OR_FOLDER")
    segment.add_argument("--start", type=Path, metavar="MASK_OR_FOLDER", help="begin at the pose of rough labels")
    segment.add_argument("--points", type=Path, metavar="FILE_OR_FOLDER", help="boundary points, as Slicer's .mrk.json")
    segment.add_argument("--batch", type=int, metavar="N", help="scans fitted at once; default: 1, or 8 on a GPU")

    refine = command("refine", "correct a network's masks or probabilities, and mesh them")
    refine.add_argument("atlas", type=Path)
    refine.add_argument("scans", type=Path, nargs="+", metavar="SCAN_OR_FOLDER")
    refine.add_argument("predictions", type=Path, metavar="PREDICTION_OR_FOLDER")
    for each in (segment, refine):
        each.add_argument("--out", type=Path, required=True, metavar="DIR", help="for masks, meshes and a report")
        each.add_argument("--references", type=Path, metavar="MASK_OR_FOLDER", help="true labels, for the report")
        each.add_argument("--resume", action="store_true", help="redo only the cases that are missing or out of date")
        each.add_argument("--mesh-format", choices=["ply", "stl", "obj", "off", "vtk", "vtp"], default="ply")
        each.add_argument(
            "--format",
            dest="formats",
            nargs="+",
            choices=["nifti", "seg.nrrd", "dicom-seg", "rtstruct"],
            default=["nifti"],
            help="of the labels; the last two need DICOM scans",
        )

    export = command("export", "make an nnU-Net data set of the accepted, or else the ok, results")
    compare = command("compare", "test where structures differ between groups of subjects")
    for each in (export, compare):
        each.add_argument("results", type=Path, metavar="DIR", help="a folder that segment or refine wrote")
        each.add_argument("--decisions", type=Path, metavar="FILE.csv", help="as saved from the report")
    export.add_argument("--out", type=Path, required=True, metavar="DATASET")
    export.add_argument("--scans", type=Path, metavar="FOLDER", help="where the scans are, if they have moved")
    _add_study(compare)

    shapes = command("shapes", "learn a shape model from masks or meshes alone")
    shapes.add_argument("shapes", type=Path, nargs="+", metavar="SHAPE_OR_FOLDER")
    shapes.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the model, tables and meshes")
    shapes.add_argument("--mirror", metavar="PATTERN", help="flip the cases whose names match, such as '*_R'")
    shapes.add_argument("--config", action="append", default=[], metavar="FILE", help="YAML settings; later files win")

    evaluate = command("evaluate", "score predicted masks against reference labels")
    evaluate.add_argument("predictions", type=Path, help="a mask, or a folder of masks")
    evaluate.add_argument("references", type=Path, help="a label, or a folder of labels with the same case names")
    evaluate.add_argument("--out", type=Path, metavar="FILE.csv", help="also write the table")
    evaluate.add_argument("--tolerance", type=float, default=2.0, metavar="MM", help="of surface Dice; default: 2")

    crossval = command("crossval", "cross-validate one or several configs; run it again to resume")
    _add_dataset(crossval)
    crossval.add_argument("--out", type=Path, required=True, metavar="DIR", help="for tables, plots and masks")
    crossval.add_argument("--folds", type=folds, default=5, metavar="N|loo", help="default: 5")
    crossval.add_argument("--config", action="extend", nargs="+", default=[], metavar="FILE", help="each is compared")
    crossval.add_argument("--true-pose", action="store_true", help="start from the pose of each true label")

    inspect = command("inspect", "show what an atlas learned")
    inspect.add_argument("atlas", type=Path, help="an atlas, or a folder of atlases")
    inspect.add_argument("--out", type=Path, metavar="DIR", help="also write a page for each, with pictures")

    for each in (evaluate, crossval):
        each.add_argument("--separate", action="store_true", help="each --label is a structure")
    for each in (segment, refine, crossval):
        each.add_argument("--shard", type=shard, default=(1, 1), metavar="I/N", help="do part I of N, in a job array")
    for each in (train, segment, refine, shapes, evaluate, crossval):
        each.add_argument(
            "--label",
            dest="labels",
            action="extend",
            nargs="+",
            default=[],
            metavar="NAME_OR_VALUE",
            help="one structure in the label files; several mean their union; default: each label is a structure",
        )
        each.add_argument("--orientation", metavar="RAS", help="where the axes point, for headers that do not say")
    for each in (train, segment, refine, export, compare, shapes, evaluate, crossval, inspect):
        each.add_argument("--overwrite", action="store_true", help="replace earlier outputs")
    return parser


def folds(text: str) -> int | None:
    return None if text.lower() == "loo" else int(text)


def count_or_path(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def shard(text: str) -> tuple[int, int]:
    index, count = map(int, text.split("/"))
    return index, count


def _add_dataset(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", help="a Decathlon or nnU-Net folder, a CSV of pairs, or a folder of scans")
    parser.add_argument("--label-folder", metavar="DIR", help="the labels of a plain folder of scans")
    parser.add_argument("--cases", type=int, metavar="N", help="use only the first N cases")
    parser.add_argument("--unlabelled", metavar="SCANS", help="a folder of further scans to learn from")
    parser.add_argument("--modality", metavar="CT|MR", help="if the data set does not say")


def _add_study(parser: ArgumentParser) -> None:
    parser.add_argument("--table", type=Path, required=True, metavar="FILE.csv", help="a row for each case")
    parser.add_argument("--by", required=True, metavar="COLUMN", help="two groups, several, or a number such as age")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for tables, meshes and a page")
    for option, metavar, purpose in (
        ("--adjust", "COLUMN", "covariates"),
        ("--only", "COLUMN=VALUE,...", "use only these rows; the first value of --by is the baseline"),
        ("--categorical", "COLUMN", "columns whose numbers stand for groups"),
    ):
        parser.add_argument(option, action="extend", nargs="+", default=[], metavar=metavar, help=purpose)
    parser.add_argument("--subject", metavar="COLUMN", help="whose each case is; default: `subject` or `patient`")
    parser.add_argument("--remove-size", action="store_true", help="compare shapes at one size")
    parser.add_argument(
        "--leave-out", nargs="*", choices=["doubtful", "truncated"], default=["truncated"], help="default: truncated"
    )
    parser.add_argument("--permutations", type=int, default=5000, metavar="N", help="default: 5000")
    parser.add_argument("--seed", type=int, default=0)
