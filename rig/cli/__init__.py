"""The command line's exit status. It imports the rest only once the arguments are parsed."""

import io
import os
import signal
import sys
from collections.abc import Sequence

from rig.cli.arguments import make_parser
from rig.core.errors import RigError


def main(argv: Sequence[str] | None = None) -> int:
    if sys.stderr is None:  # closed from the start. A file of the record must not get its number
        sys.stderr = open(os.devnull, "w")  # noqa: PTH123, SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may lack ρ or ±
        sys.stdout.reconfigure(errors="replace")
    args = make_parser().parse_args(argv)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from rig.cli import commands

        return getattr(commands, args.command)(args) or 0
    except RigError as error:
        return _fail(str(error), error.exit_status)
    except ModuleNotFoundError as error:
        if error.name not in ("minisweagent", "datasets"):
            raise
        return _fail(
            f'this needs {error.name}, which a light install lacks. Run: scripts/setup ""', 2
        )
    except BrokenPipeError:  # a reader such as `head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        return _fail(f"{error}. What was recorded until then is kept.", 1)
    except KeyboardInterrupt:
        return _fail("interrupted. The same command goes on with what is left.", 130)
    finally:
        signal.signal(signal.SIGTERM, before)


def _fail(message: str, status: int) -> int:
    from rig.core.terminal import say

    say(f"rig: {message}")
    return status
