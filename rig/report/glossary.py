"""What the report's terms and policies mean, and what a report is called."""

import re

from rig.core.grammar import counted
from rig.policies.spec import describe_built_in
from rig.results.document import Summary
from rig.results.figures import FIGURES
from rig.settings.policy_text import links

TERMS = {
    "policy": "A rule that decides what of an agent's history the model is sent at each call.",
    "arm": "A policy with its settings, under a name. The others are compared with the baseline.",
    "attempt": "One task, worked once under one arm.",
    "observation": "The result of a tool that the agent called.",
    **{str(key): each.meaning for key, each in FIGURES.items()},
    "rho": "ρ is the share of the hits seen here that your own cache would still serve.",
    "rho_star": (
        "ρ* is the break-even: the share of these cache hits at which a policy and the baseline "
        "cost the same. A policy that edits old text wins where the cache serves less."
    ),
}
LABELS = {key: key.capitalize() for key in TERMS} | {"rho": "ρ", "rho_star": "ρ*"}
LABELS |= {key: each.label for key, each in FIGURES.items()}
MOST_NAMED = 3


def model_of(summary: Summary) -> str:
    return counted(len(summary["models"]), "models") if summary["models"][2:] else summary["model"]


def title(summary: Summary) -> str:
    others = [arm["name"] for arm in summary["arms"] if arm["name"] != summary["baseline"]]
    model = model_of(summary)
    if not others:
        return f"{summary['baseline']} on {model}"
    named = counted(len(others), "arms") if others[MOST_NAMED:] else ", ".join(others)
    return f"{named} against {summary['baseline']}, on {model}"


def describe_policy(text: str, as_it_ran: bool = False) -> str:
    """A built-in policy's own first line, with the values of its settings filled in."""
    if as_it_ran and text == "eager":
        return "This is your agent as it ran."
    return " Then: ".join(map(_describe_link, links(text)))


def _describe_link(text: str) -> str:
    if ".py:" in text:
        return "A policy of your own."
    name, _, given = re.sub(r"^mask-([0-9]+):?", r"mask:keep=\1,", text).partition(":")
    if not (policy := next((p for p in describe_built_in() if p["name"] == name), None)):
        return "A policy that this release does not have."
    values = policy["settings"] | dict(re.findall(r"(\w+)\s*=\s*([^,]+)", given))
    values |= {"scope": "reasoning and output"} if values.get("scope") == "both" else {}
    text = re.sub(r"`(\w+)`", lambda word: str(values.get(word[1], word[1])), policy["summary"])
    return text.replace("after a delay of 0 turns", "at once")
