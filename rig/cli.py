"""The command line's arguments and exit status. It imports the rest only once they are parsed."""

import argparse
import signal
import sys
from collections.abc import Sequence

from rig.errors import RigError


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from rig import commands

        getattr(commands, args.command)(args)
    except RigError as error:
        return _fail(str(error), error.exit_status)
    except OSError as error:
        return _fail(f"{error}. What was recorded until then is kept.", 1)
    except KeyboardInterrupt:
        return _fail("interrupted. Finished attempts are kept; the same command goes on.", 130)
    return 0


def _fail(message: str, status: int) -> int:
    from rig.report.plain import plain

    print(f"rig: {plain(message)}", file=sys.stderr)
    return status


def _totals(text: str) -> tuple[float, float]:
    try:
        prompt, cached = map(float, text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"'{text}' is not PROMPT,CACHED: two numbers without separators, as in 225600,215600"
        ) from None
    return prompt, cached


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rig",
        description="Measure what a context policy costs in prefill, time and energy.",
        epilog="To begin: rig run demo",
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        # No abbreviations: a later flag could make one ambiguous, and break a user's script.
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.add_argument("--json", action="store_true", help="print one JSON document")
        return sub

    add = command("run", "run a study, or go on with it").add_argument
    add("study", metavar="STUDY", help="a YAML file, or a bundled study such as demo")
    add("--engine", metavar="KIND", help="embedded or vllm")
    add("--url", help="attach to a server, and do not start one")
    add("--model", metavar="NAME", help="a model on the hub, or a folder")
    add("--chat-template", metavar="FILE", help="a Jinja template to replace the model's")
    add("--tasks", metavar="SOURCE", help="'bundled', or a folder of tasks")
    add("--limit", metavar="N", type=int, help="only the first N tasks")
    add("--max-calls", metavar="N", type=int, help="the cap on an attempt's model calls")
    add(
        "--policy",
        metavar="P",
        action="append",
        default=[],
        help="eager, mask-K, compact, NAME:key=value or FILE.py:FUNCTION; once for each arm",
    )
    add("--set", metavar="KEY=VALUE", action="append", default=[], help="override a setting")
    add("--out", metavar="DIR", help="the run's folder (default: runs/STUDY)")
    add("--dry-run", action="store_true", help="print the plan, and run nothing")

    add = command("report", "print the table and verdicts of a run's folder").add_argument
    add("folder", metavar="DIR")
    add("--baseline", metavar="ARM", help="the arm to compare with (default: the first)")

    add = command("breakeven", "compute the break-even from two pairs of totals").add_argument
    add("--baseline", metavar="P,C", type=_totals, required=True, help="prompt and cached tokens")
    add("--policy", metavar="P,C", type=_totals, required=True, help="the same, under the policy")
    return parser
