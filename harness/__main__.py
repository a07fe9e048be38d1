"""Run the `two-dot` command as `python -m harness`, which `accelerate launch -m` requires."""

import sys

from harness.cli import main

sys.exit(main())
