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
    **{str(key): figure.meaning for key, figure in FIGURES.items()},
    "rho": "ρ is the share of the hits seen here that your own cache would still serve.",
    "rho_star": (
        "ρ* is the break-even: the share of these cache hits at which a policy and the baseline "
        "cost the same. A policy that edits old text wins where the cache serves less."
    ),
}
LABELS = {key: key.capitalize() for key in TERMS} | {"rho": "ρ", "rho_star": "ρ*"}
LABELS |= {key: figure.label for key, figure in FIGURES.items()}
# Beyond these numbers, a title counts the models or the arms and does not name them.
MOST_NAMED_MODELS = 2
MOST_NAMED_ARMS = 3
WHAT_COMPACT_DOES = "Drops the early turns once. To compact as agents do, use summary or lean."
ABOUT_COMPACT = (
    "The policy compact drops the early turns once, and writes no summary. To compact as agents "
    "do, use the policy summary or lean."
)


def model_of(summary: Summary) -> str:
    """Return the names of the run's models, or their number if there are many."""
    if len(summary["models"]) > MOST_NAMED_MODELS:
        return counted(len(summary["models"]), "models")
    return summary["model"]


def title(summary: Summary) -> str:
    """Return the report's title, which says what is compared with what, and on which model."""
    others = [arm["name"] for arm in summary["arms"] if arm["name"] != summary["baseline"]]
    model = model_of(summary)
    if not others:
        return f"{summary['baseline']} on {model}"
    named = counted(len(others), "arms") if len(others) > MOST_NAMED_ARMS else ", ".join(others)
    return f"{named} against {summary['baseline']}, on {model}"


def describe_policy(text: str, as_it_ran: bool = False) -> str:
    """Return what a policy does, given its text as `--policy` takes it, which may be a chain.

    The reports print it beside an arm's name, for a reader who does not know the policies.
    `as_it_ran` says that the figures of `eager`, the unedited history, are the provider's own
    counts for the user's logs.
    """
    if as_it_ran and text == "eager":
        return "This is your agent as it ran."
    return " Then: ".join(map(_describe_link, links(text)))


def _describe_link(text: str) -> str:
    """Return the first line of one built-in policy's docstring, with its settings filled in."""
    if ".py:" in text:
        return "A policy of your own."
    # "mask-5" is short for "mask:keep=5".
    spelled_out = re.sub(r"^mask-([0-9]+):?", r"mask:keep=\1,", text)
    name, _, settings_text = spelled_out.partition(":")
    policy = next((known for known in describe_built_in() if known["name"] == name), None)
    if not policy:
        return "A policy that this release does not have."

    given_settings = dict(re.findall(r"(\w+)\s*=\s*([^,]+)", settings_text))
    settings = policy["settings"] | given_settings
    if settings.get("scope") == "both":
        settings["scope"] = "reasoning and output"

    def value_of(quoted_name: re.Match[str]) -> str:
        """Return the value of a setting that the summary names in backticks, or else the word."""
        return str(settings.get(quoted_name[1], quoted_name[1]))

    description = re.sub(r"`(\w+)`", value_of, policy["summary"])
    return description.replace("once it is 0 turns old", "at once")
