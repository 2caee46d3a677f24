"""Train an atlas with every Lightning option at hand.

python train.py --config configs/liver.yaml --data.dataset DATASET --trainer.devices 2
"""

import sys

from torchmpam.cli import plainly
from torchmpam.progress import with_progress
from torchmpam.runs.jobs import parse_job
from torchmpam.runs.training import train


def main() -> int:
    train(parse_job(sys.argv[1:]), with_progress)
    return 0


if __name__ == "__main__":
    sys.exit(plainly(main))
