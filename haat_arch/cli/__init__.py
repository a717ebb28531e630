"""The `haat` and `basicsr` commands."""

from __future__ import annotations

import sys
from argparse import ArgumentParser
from collections.abc import Sequence

from ..errors import Stopped, UserError, first_line
from . import commands
from .parsers import basicsr_parser, haat_parser


def main(argv: Sequence[str] | None = None) -> int:
    return _run(haat_parser(), argv)


def basicsr_main(argv: Sequence[str] | None = None) -> int:
    return _run(basicsr_parser(), argv)


def _run(parser: ArgumentParser, argv: Sequence[str] | None) -> int:
    args = parser.parse_args(argv)
    try:
        if getattr(args, "imports", None):
            from ..checkpoint.blueprint import import_networks

            import_networks(args.imports)
        getattr(commands, args.command)(args)
    except (UserError, OSError) as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 1
    except (MemoryError, RuntimeError) as error:
        if not any(words in repr(error).lower() for words in ("memoryerror", "allocate memory")):
            raise
        print(f"{parser.prog}: error: out of memory: {first_line(error)}", file=sys.stderr)
        return 1
    except Stopped as stopped:
        print(stopped, file=sys.stderr)
        return stopped.exit_code
    except KeyboardInterrupt:
        return 130
    return 0
