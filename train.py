"""Train an atlas with every Lightning option at hand.

python train.py --config configs/liver.yaml --data.dataset DATASET --trainer.devices 2
"""

import sys

from torchmpam.cli import plainly, share_the_machine


def main() -> int:
    share_the_machine()
    from torchmpam.cli.commands import run_training
    from torchmpam.runs.jobs import parse_job

    return run_training(parse_job(sys.argv[1:]))


if __name__ == "__main__":
    sys.exit(plainly(main))
