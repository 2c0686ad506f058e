"""The arguments that the studies of recorded trajectories share."""

import argparse
from typing import Any

parser = argparse.ArgumentParser(formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("paths", nargs="+", help="trajectories, or folders of them")
parser.add_argument("--model")
parser.add_argument("--chat-template")
parser.add_argument("--max-calls", type=int)


def parse(description: str | None) -> tuple[argparse.Namespace, dict[str, Any]]:
    """The arguments, and those of them that are settings for `rig.predict`."""
    parser.description = description
    args = parser.parse_args()
    given = {"model": args.model, "chat_template": args.chat_template}
    # These studies are of vLLM's cache, whichever provider the trajectories were made with.
    given |= {"agent.max_calls": args.max_calls, "engine.version": "0.36.0"}
    return args, {key: value for key, value in given.items() if value}
