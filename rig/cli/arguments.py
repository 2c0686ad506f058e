"""Declares the command line's commands and flags, and parses the flags' values.

The order of a command's flags is their order in --help.

Each `_declare_NAME` adds the flags of `rig NAME`. The functions that take `text` are argparse
types, so a bad value is refused with the usage before any work begins.
"""

import re
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, RawDescriptionHelpFormatter
from datetime import datetime, time
from pathlib import Path

from rig import __version__

PRICES_HELP = "flat, cached, write-premium, write-premium-1h, or a YAML file (default: list prices)"
PROFILE_HELP = "what rig calibrate wrote, for predicted time and energy"
COMMANDS_WITH_A_REPORT = ("run", "replay", "predict", "capacity", "proxy", "report", "grade")
MAX_PORT = 65535
COMMANDS = {
    "Measure, on your own card": {
        "run": "run a study, which is a model on some tasks under some policies",
        "prepare": "download a study's model and tasks before it runs",
        "doctor": "check that a study can run on this machine",
        "verify": "check that the rig's figures are right on this card",
        "grade": "run the tests of the patches that a run left ungraded",
        "replay": "measure policies by sending your agent's logged calls to an engine",
        "calibrate": "time an engine's calls, so that predictions have its seconds and joules",
    },
    "Predict, from your agent's logs": {
        "explain": "show your bill, and why cache hits were lost",
        "predict": "predict your bill under other policies",
        "capacity": "predict how many agents one server can serve",
        "breakeven": "from token totals alone, find on which caches a policy saves prefill",
    },
    "Try a policy on your live agent": {
        "proxy": "pass the agent's calls on to its server, and compare policies on them",
    },
    "Read and share results": {
        "report": "print a stored run's report, or write its page and its tables",
        "bundle": "pack a run into a zip file that a reviewer can check",
        "repeat": "run a bundle again, and compare the counts",
    },
    "Look up": {
        "policies": "list the built-in policies, which are the ways to shorten a history",
        "cards": "list the GPUs that --card knows",
    },
}


def make_parser() -> ArgumentParser:
    """Return the parser of the whole command line."""
    parser = ArgumentParser(
        prog="rig",
        usage="rig [-h] [--version] COMMAND ...",
        description=_overview(),
        epilog="To begin: rig run demo. For a command's flags: rig COMMAND --help",
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"prefix-rig {__version__}")
    commands = parser.add_subparsers(
        dest="command", required=True, metavar="COMMAND", prog="rig", help=SUPPRESS
    )
    summaries = {name: text for group in COMMANDS.values() for name, text in group.items()}

    def add_command(name: str) -> ArgumentParser:
        """Add a command with the flags that choose its output, and return its parser."""
        # Flags cannot be abbreviated: a later flag could make one ambiguous, and break a script.
        command = commands.add_parser(name, description=summaries[name], allow_abbrev=False)
        command.add_argument("--json", action="store_true", help="print one JSON document")
        if name in COMMANDS_WITH_A_REPORT:
            command.add_argument(
                "--details", action="store_true", help="print every figure and note"
            )
        return command

    _declare_run(add_command("run"))
    _declare_replay(add_command("replay"))
    _declare_predict(add_command("predict"))
    _declare_capacity(add_command("capacity"))
    _declare_explain(add_command("explain"))
    _declare_prepare(add_command("prepare"))
    _declare_doctor(add_command("doctor"))
    _declare_verify(add_command("verify"))
    _declare_calibrate(add_command("calibrate"))
    _declare_proxy(add_command("proxy"))
    _declare_report(add_command("report"))
    _declare_bundle(add_command("bundle"))
    _declare_repeat(add_command("repeat"))
    _declare_grade(add_command("grade"))
    _declare_breakeven(add_command("breakeven"))
    add_command("cards")
    add_command("policies")
    return parser


def _overview() -> str:
    """Return what the rig is for, and its commands in their groups."""
    lines = ["Measure what shortening a coding agent's history saves in money, time and energy."]
    for heading, group in COMMANDS.items():
        lines += ["", f"{heading}:"]
        lines += [f"  {name:11}{summary}" for name, summary in group.items()]
    return "\n".join(lines)


def _declare_run(parser: ArgumentParser) -> None:
    """Add the flags of `rig run`, which runs a study's tasks, or only plans them."""
    _add_study_flags(parser)
    parser.add_argument("--out", metavar="DIR", help="the run's folder (default: runs/STUDY)")
    parser.add_argument(
        "--devices", metavar="all|0,1", help="start an engine on each of these cards"
    )
    parser.add_argument(
        "--until", metavar="HH:MM", type=_time_of_day, help="stop by this local time"
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="print the plan, the tasks needed and the hours"
    )
    parser.add_argument(
        "--loss", metavar="POINTS", type=_positive_number, help="the loss to plan for (default: 5)"
    )
    parser.add_argument(
        "--pilot", metavar="DIR", type=Path, help="plan from this small run, and not from guesses"
    )


def _declare_replay(parser: ArgumentParser) -> None:
    """Add the flags of `rig replay`, which measures recorded turns on a real engine."""
    _add_recording_flags(parser)
    _add_engine_flags(parser)
    parser.add_argument("--out", metavar="DIR", help="the run's folder (default: runs/replay)")


def _declare_predict(parser: ArgumentParser) -> None:
    """Add the flags of `rig predict`, which simulates recorded turns and can gate a user's CI."""
    _add_prediction_flags(parser)
    parser.add_argument(
        "--out", metavar="DIR", help="keep the record here (default: nothing is written)"
    )
    parser.add_argument(
        "--against", metavar="FILE", help="exit 3 if worse than this saved --json output"
    )
    parser.add_argument(
        "--max-increase",
        metavar="FIGURE=LIMIT",
        action="append",
        default=[],
        help="what counts as worse, as in uncached_tokens=2%% (default: any rise in that figure)",
    )


def _declare_capacity(parser: ArgumentParser) -> None:
    """Add the flags of `rig capacity`, which searches for the most agents on a server."""
    _add_prediction_flags(parser)
    parser.add_argument(
        "--first-token-p95", metavar="SECONDS", type=_positive_number, default=5, help="the target"
    )
    parser.add_argument(
        "--cache-gib",
        metavar="G/G",
        type=_sizes_gib,
        default=[],
        help="sizes of the KV cache to try",
    )
    parser.add_argument(
        "--offload-gib",
        metavar="G/G",
        type=_sizes_gib,
        default=[],
        help="sizes of a CPU tier to try",
    )
    parser.add_argument(
        "--cache-dtype", metavar="T/T", default="", help="types of cache to try, as in auto/fp8"
    )
    parser.add_argument(
        "--replicas", metavar="N/N", type=_counts, default=[1], help="numbers of servers to try"
    )
    parser.add_argument(
        "--max-agents", metavar="N", type=int, default=64, help="the most to try (default: 64)"
    )
    parser.add_argument(
        "--metrics", metavar="FILE", nargs=2, help="two saved readings of a server's /metrics"
    )
    parser.add_argument(
        "--out", metavar="DIR", default="runs/capacity", help="for the figure and the JSON"
    )


def _declare_explain(parser: ArgumentParser) -> None:
    """Add the flags of `rig explain`, which tells why cache hits were lost."""
    _add_prediction_flags(parser)
    parser.add_argument(
        "--top", metavar="N", type=_whole_number, help="how many breaks and conversations to print"
    )


def _declare_prepare(parser: ArgumentParser) -> None:
    """Add the flags of `rig prepare`, which takes a run's flags to fetch what that run needs."""
    _add_study_flags(parser)


def _declare_doctor(parser: ArgumentParser) -> None:
    """Add the flags of `rig doctor`, which checks only the machine if no study is named."""
    _add_study_flags(parser, study_is_optional=True)


def _declare_verify(parser: ArgumentParser) -> None:
    """Add the flags of `rig verify`, which tests the rig's figures on the user's engine."""
    _add_model_flags(parser)
    _add_engine_flags(parser)
    parser.add_argument("study", metavar="STUDY", help="whose model and engine to test")
    parser.add_argument(
        "--card", metavar="NAME", help="whose estimate to test (default: that of the card found)"
    )
    parser.add_argument(
        "--minutes", metavar="M", type=float, default=10, help="about how long to measure"
    )
    parser.add_argument(
        "--out", metavar="FILE", default="rig-verify.json", help="where to write the findings"
    )


def _declare_calibrate(parser: ArgumentParser) -> None:
    """Add the flags of `rig calibrate`, which fits the profile that --profile takes."""
    _add_model_flags(parser)
    _add_engine_flags(parser)
    parser.add_argument(
        "paths", metavar="PATH", nargs="*", help="trajectories to measure (default: made-up calls)"
    )
    parser.add_argument("--study", help="take the model and engine of this study")
    parser.add_argument(
        "--minutes", type=float, default=4, help="how long to spend on made-up calls"
    )
    parser.add_argument(
        "--out", metavar="DIR", default="runs/calibration", help="for the record and the profile"
    )


def _declare_proxy(parser: ArgumentParser) -> None:
    """Add the flags of `rig proxy`, which records an agent's calls to its server."""
    parser.add_argument(
        "--upstream", metavar="URL", required=True, help="the server, with or without /v1"
    )
    parser.add_argument(
        "--policy",
        metavar="P",
        action="append",
        default=[],
        help="apply this to each conversation. Several make a trial, whose baseline is the first",
    )
    parser.add_argument(
        "--port", metavar="N", type=_port, default=8411, help="on 127.0.0.1; 0 takes a free one"
    )
    parser.add_argument("--out", metavar="DIR", default="runs/proxy", help="the recording's folder")
    parser.add_argument(
        "--no-text", action="store_true", help="record counts and times, but no conversation"
    )
    parser.add_argument(
        "--gpu", metavar="UUID", action="append", default=[], help="a card that the server is on"
    )
    parser.add_argument("--prices", metavar="NAME", help=PRICES_HELP)
    parser.add_argument(
        "--expiry",
        metavar="SECONDS",
        type=_positive_number,
        help="the cache's lifetime, if not the provider's usual one",
    )
    parser.add_argument(
        "--max-context",
        metavar="N",
        type=_positive_integer,
        help="the context window that the agent keeps to, if not its model's usual one",
    )


def _declare_report(parser: ArgumentParser) -> None:
    """Add the flags of `rig report`, which reads a stored run and measures nothing."""
    parser.add_argument(
        "folders", metavar="DIR", nargs="+", help="its folder, those of its shards, or a bundle"
    )
    parser.add_argument(
        "--baseline", metavar="ARM", help="the arm to compare with (default: the first)"
    )
    parser.add_argument("--prices", metavar="NAME", help=PRICES_HELP)
    parser.add_argument("--profile", metavar="DIR", help=PROFILE_HELP)
    parser.add_argument("--html", metavar="FILE", help="also write the report as one page")
    parser.add_argument(
        "--export", metavar="DIR", help="also write its figures and tables as files"
    )
    parser.add_argument(
        "--show",
        metavar="ARM",
        action="append",
        default=[],
        help="with --export: draw this arm in colour, and beside a sweep. Give it for each arm",
    )
    parser.add_argument(
        "--intervals",
        choices=["jackknife", "bootstrap"],
        default="jackknife",
        help="how the 95%% intervals are worked out (default: jackknife)",
    )


def _declare_bundle(parser: ArgumentParser) -> None:
    """Add the flags of `rig bundle`, which packs a run for a reviewer."""
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument(
        "--out", metavar="FILE", help="the zip file (default: the folder's name, with .zip)"
    )
    parser.add_argument(
        "--no-text", action="store_true", help="leave out the conversations, patches and logs"
    )


def _declare_repeat(parser: ArgumentParser) -> None:
    """Add the flags of `rig repeat`, which runs a bundle's study on this machine."""
    _add_model_flags(parser)
    _add_engine_flags(parser)
    parser.add_argument("bundle", metavar="FILE")
    parser.add_argument(
        "--yes", action="store_true", help="run the code and commands that the bundle names"
    )
    parser.add_argument(
        "--inputs", metavar="PATH", nargs="+", default=[], help="recordings that it lacks"
    )
    parser.add_argument("--tasks", metavar="SOURCE", help="where its tasks are on this machine")
    parser.add_argument("--out", metavar="DIR", default="runs/repeat", help="the new run's folder")


def _declare_grade(parser: ArgumentParser) -> None:
    """Add the flags of `rig grade`, which grades the patches of a stored run."""
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument(
        "--tasks", metavar="SOURCE", help="where the study's tasks are on this machine"
    )
    parser.add_argument(
        "--set", metavar="KEY=VALUE", action="append", default=[], help="such as tasks.registry"
    )


def _declare_breakeven(parser: ArgumentParser) -> None:
    """Add the flags of `rig breakeven`, which needs only token totals and no run."""
    parser.add_argument(
        "--baseline",
        metavar="PROMPT,CACHED",
        type=_token_totals,
        required=True,
        help="prompt and cached tokens",
    )
    parser.add_argument(
        "--policy",
        metavar="PROMPT,CACHED",
        type=_token_totals,
        required=True,
        help="the same, under the policy",
    )


def _add_study_flags(parser: ArgumentParser, study_is_optional: bool = False) -> None:
    """Add the flags of a command that takes a study, and the choice of its tasks."""
    parser.add_argument(
        "study",
        metavar="STUDY",
        nargs="?" if study_is_optional else None,
        help="a YAML file, or a bundled study such as demo or paper",
    )
    _add_engine_flags(parser)
    _add_arm_flags(parser)
    parser.add_argument(
        "--agent",
        metavar="NAME",
        action="append",
        default=[],
        help="pi, opencode, codex, claude-code, qwen-code or mini-swe-agent. Each runs each policy",
    )
    parser.add_argument(
        "--tasks",
        metavar="SOURCE",
        help="bundled, verified, lite, harbor:NAME, or a file or folder of tasks",
    )
    parser.add_argument("--limit", metavar="N", type=int, help="only the first N tasks")
    parser.add_argument(
        "--shard", metavar="I/N", type=_shard, default=(1, 1), help="only share I of N, from 1"
    )


def _add_recording_flags(parser: ArgumentParser, paths_are_optional: bool = False) -> None:
    """Add the flags of a command that tries policies on recorded turns."""
    paths_help = "trajectories, request logs or runs: files, or folders of them"
    if paths_are_optional:
        paths_help += " (default: the logs of the agents that you have)"
    parser.add_argument(
        "paths", metavar="PATH", nargs="*" if paths_are_optional else "+", help=paths_help
    )
    parser.add_argument("--study", help="take the arms, prices, model and engine of this study")
    _add_arm_flags(parser)


def _add_prediction_flags(parser: ArgumentParser) -> None:
    """Add the flags of a command that plays recorded turns through a simulated cache."""
    _add_recording_flags(parser, paths_are_optional=True)
    parser.add_argument(
        "--block-size", metavar="B", type=int, help="tokens in a block of the cache"
    )
    parser.add_argument("--url", help="take the cache's layout from this running vLLM")
    parser.add_argument(
        "--hosted", metavar="NAME", help="a provider's cache: explicit-5m, automatic-1h and so on"
    )
    parser.add_argument(
        "--max-context", metavar="N", type=int, help="the context limit (default: none)"
    )
    parser.add_argument(
        "--live", metavar="DIR", help="take the extra calls from this live run or trial"
    )


def _add_engine_flags(parser: ArgumentParser) -> None:
    """Add the flags that choose a real engine."""
    parser.add_argument("--engine", metavar="KIND", help="embedded, vllm, sglang or openai")
    parser.add_argument("--url", help="attach to a server, and do not start one")


def _add_model_flags(parser: ArgumentParser) -> None:
    """Add the flags that choose the model, with --max-calls and --set."""
    parser.add_argument("--model", metavar="NAME", help="a model on the hub, or a folder")
    parser.add_argument(
        "--chat-template", metavar="FILE", help="a Jinja template to replace the model's"
    )
    parser.add_argument(
        "--max-calls", metavar="N", type=int, help="the cap on an attempt's model calls"
    )
    parser.add_argument(
        "--set", metavar="KEY=VALUE", action="append", default=[], help="override a setting"
    )


def _add_arm_flags(parser: ArgumentParser) -> None:
    """Add the flags that choose the policies to compare, their load, and how they are costed."""
    _add_model_flags(parser)
    parser.add_argument(
        "--policy",
        metavar="P",
        action="append",
        default=[],
        help="a policy to compare, once for each: mask-K, NAME:key=value or FILE.py:FUNCTION. To "
        "summarize the history, use summary or lean, and not compact. See: rig policies",
    )
    parser.add_argument("--prices", metavar="NAME", help=PRICES_HELP)
    parser.add_argument("--profile", metavar="DIR", help=PROFILE_HELP)
    parser.add_argument(
        "--card", metavar="NAME", help="estimate seconds and joules on this GPU. See: rig cards"
    )
    parser.add_argument(
        "--rho", metavar="R", help="the chance that a call keeps its cache; 0/0.5/1 sweeps it"
    )
    parser.add_argument("--concurrency", metavar="N", help="attempts at once; 1/4/16 sweeps it")
    parser.add_argument(
        "--blocks", metavar="N", help="the cache's size, as num_gpu_blocks; 500/1000 sweeps it"
    )


def _token_totals(text: str) -> tuple[float, float]:
    """Parse PROMPT,CACHED into the two numbers of tokens."""
    try:
        prompt, cached = map(float, text.split(","))
    except ValueError:
        raise ArgumentTypeError(
            f"'{text}' is not PROMPT,CACHED: two numbers without separators, as in 225600,215600"
        ) from None
    return prompt, cached


def _sizes_gib(text: str) -> list[float]:
    """Parse sizes with slashes between them, and return them sorted, each once."""
    text = text.replace(" ", "")
    if not re.fullmatch(r"\d+(\.\d+)?(/\d+(\.\d+)?)*", text):
        raise ArgumentTypeError(f"'{text}' is not GiB, or several with slashes, as in 8/16/24.5")
    return sorted({float(size) for size in text.split("/")})


def _counts(text: str) -> list[int]:
    """Parse numbers from 1 to 9999 with slashes between them, and return them sorted, each once."""
    text = text.replace(" ", "")
    if not re.fullmatch(r"[1-9]\d{0,3}(/[1-9]\d{0,3})*", text):
        raise ArgumentTypeError(f"'{text}' is not a number from 1 on, or several, as in 1/2/4")
    return sorted(set(map(int, text.split("/"))))


def _positive_number(text: str) -> float:
    """Parse a plain decimal above 0. The pattern refuses nan and inf, which `float` would take."""
    if not re.fullmatch(r"\d*\.?\d+", text) or float(text) == 0:
        raise ArgumentTypeError(f"'{text}' is not a number above 0, as in 2.5")
    return float(text)


def _whole_number(text: str) -> int:
    """Parse an integer from 0 on, for a flag at which 0 is allowed."""
    if not text.isdecimal():
        raise ArgumentTypeError(f"'{text}' is not a whole number, as in 10")
    return int(text)


def _positive_integer(text: str) -> int:
    """Parse an integer from 1 on, for a size at which 0 would mean nothing."""
    if not re.fullmatch(r"[0-9]+", text) or int(text) == 0:
        raise ArgumentTypeError(f"'{text}' is not a whole number above 0, as in 200000")
    return int(text)


def _port(text: str) -> int:
    """Parse the proxy's port. 0 is allowed, and lets the system choose a free one."""
    if not re.fullmatch(r"[0-9]{1,5}", text) or int(text) > MAX_PORT:
        raise ArgumentTypeError(f"'{text}' is not a port from 0 to {MAX_PORT}")
    return int(text)


def _shard(text: str) -> tuple[int, int]:
    """Parse I/N into the shard's number, from 1, and the number of shards."""
    match = re.fullmatch(r"([0-9]+)/([0-9]+)", text)
    if match:
        number = int(match[1])
        shards = int(match[2])
        if 1 <= number <= shards:
            return number, shards
    raise ArgumentTypeError(f"'{text}' is not I/N with I from 1 to N, as in 2/8")


def _time_of_day(text: str) -> time:
    """Parse the HH:MM of --until. It has no date: the run stops when that time next comes."""
    try:
        return datetime.strptime(text, "%H:%M").time()
    except ValueError:
        raise ArgumentTypeError(
            f"'{text}' is not a time on the 24-hour clock, as in 08:00"
        ) from None
