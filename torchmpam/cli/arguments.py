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
    for each in (train, segment, refine, shapes, evaluate, crossval, inspect):
        each.add_argument("--overwrite", action="store_true", help="replace earlier outputs")
    return parser


def folds(text: str) -> int | None:
    return None if text.lower() == "loo" else int(text)


def shard(text: str) -> tuple[int, int]:
    index, count = map(int, text.split("/"))
    return index, count


def _add_dataset(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", help="a Decathlon or nnU-Net folder, a CSV of pairs, or a folder of scans")
    parser.add_argument("--label-folder", metavar="DIR", help="the labels of a plain folder of scans")
    parser.add_argument("--cases", type=int, metavar="N", help="use only the first N cases")
    parser.add_argument("--modality", metavar="CT|MR", help="if the data set does not say")
