"""``python -m torchmpam``."""

import sys

from torchmpam.cli import main

sys.exit(main())
