"""The `two-dot` command: a thin layer over the Python functions."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence

from .arguments import build_parser
from .output import try_command


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(build_parser().parse_args(argv))
    # Huge pages avoid a page fault for every 4 kB of each large tensor, which halves a ResNet's time on Linux.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if argv is None:  # running as the entry point, so process-wide settings may be changed
        # Full collections traverse every object that torch and transformers import: a third of startup and exit time.
        gc.set_threshold(*gc.get_threshold()[:2], 1000)
        atexit.register(gc.freeze)
    from . import commands

    command_name = arguments.pop("command")
    try:
        return 0 if try_command(commands.COMMANDS[command_name], **arguments) else 1
    except BrokenPipeError:  # for example with `| head`. Redirect stdout, or the flush at exit would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0 if command_name in commands.READ_ONLY_COMMANDS else 141
    except KeyboardInterrupt:
        print("Interrupted. Completed work is saved.", file=sys.stderr)
        return 130
