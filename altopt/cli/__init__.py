"""The `altopt` command."""

import sys
from collections.abc import Sequence

from altopt.cli.errors import UsageError
from altopt.cli.run import run

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 1 for a wrong result, 2 for bad input."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        if arguments[:1] == ["run"]:  # Its arguments are another program's, and it must not import torch.
            return run(arguments[1:])
        from altopt.cli.commands import parser

        options = parser().parse_args(arguments)
        return options.run(options)
    except UsageError as error:
        print(f"altopt: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("altopt: interrupted", file=sys.stderr)
        return 130
