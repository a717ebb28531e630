"""The `haat` and `basicsr` commands."""

from __future__ import annotations

import re
import signal
import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from ..errors import Stopped, UserError, first_line, is_out_of_memory
from . import commands
from .parsers import basicsr_parser, haat_parser


def main(argv: Sequence[str] | None = None) -> int:
    return _run(haat_parser(), argv)


def basicsr_main(argv: Sequence[str] | None = None) -> int:
    return _run(basicsr_parser(), argv)


def _run(parser: ArgumentParser, argv: Sequence[str] | None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    # torch.distributed.launch puts this before the command. LOCAL_RANK says the same.
    if argv and re.fullmatch(r"--local[-_]rank=\d+", argv[0]):
        del argv[0]
    args = parser.parse_args(argv, Namespace(argv=argv))
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # we have a limit of our own
    before = signal.signal(signal.SIGTERM, _stop)
    try:
        if getattr(args, "imports", None):
            from ..checkpoint.blueprint import import_networks

            import_networks(args.imports)
        getattr(commands, args.command.replace("-", "_"))(args)
    except (UserError, OSError) as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 1
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        print(f"{parser.prog}: error: out of memory: {first_line(error)}", file=sys.stderr)
        return 1
    except Stopped as stopped:
        print(stopped, file=sys.stderr)
        return stopped.exit_code
    except KeyboardInterrupt:
        return 130
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0


def _stop(number: int, _: object) -> None:
    """Unwind as Ctrl-C does, so that nothing half-written is left."""
    raise Stopped("Stopped", number)
