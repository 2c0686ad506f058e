"""What the report's terms and policies mean, and what a report is called."""

import re

from rig.policies.spec import describe_built_in
from rig.stats.document import Summary
from rig.stats.words import counted
from rig.study.policy_text import links

TERMS = {
    "policy": "A rule that decides what of an agent's history the model is sent at each call.",
    "arm": "A policy with its settings, under a name. The others are compared with the baseline.",
    "attempt": "One task, worked once under one arm.",
    "observation": "The result of a tool that the agent called.",
    "prompt_tokens": "P: all that the model was sent, added up over an attempt's calls.",
    "cached_tokens": "C: the prompt tokens that the engine found in its prefix cache.",
    "uncached_tokens": "U, or prefill: the prompt tokens that the engine had to compute, P - C.",
    "coverage": "The share of the prompt tokens that were cached, C / P.",
    "peak_prompt_tokens": "The longest prompt of an attempt.",
    "cost": (
        "The bill for input and output under the price table. With a bundled table, its unit is "
        "the price of one uncached input token."
    ),
    "wall_s": "The time from an attempt's start to its end.",
    "model_s": "The part of the wall time that was spent waiting for the model.",
    "energy_j": "What the engine's GPUs used during an attempt.",
    "net_energy_j": "What the engine's GPUs used, less what they use while idle.",
    "facts_kept": (
        "Of the names, paths and numbers that the agent read and later typed, the share that was "
        "still in its prompt then."
    ),
    "corrections_kept": (
        "Of the values that were corrected, the share whose stale value was never in a prompt "
        "without the new one."
    ),
    "reasons_kept": (
        "Of the reasons that the agent gave for an edit, the share still in its prompt when it "
        "edited that file again."
    ),
    "resolved": "The attempts whose patch passed the task's hidden tests.",
    "score": (
        "The share of the code blocks to be changed that are among the five which the agent named."
    ),
    "retriever_recall": "The score that the preloaded blocks would get as an answer.",
    "attempts": "How many attempts count.",
    "first_token_median_s": "Half of the calls waited less than this for their first token.",
    "first_token_p95_s": "Nineteen calls in twenty waited less than this for their first token.",
    "attempts_per_hour": "How many attempts the server finished in an hour of work.",
    "preemptions": (
        "How often the engine, short of cache, put a request back and computed it again."
    ),
    "achieved_rho": "The hits at this load, as a share of the hits with a cache to oneself.",
    "rho": "ρ is the share of the hits seen here that your own cache would still serve.",
    "rho_star": (
        "ρ* is the break-even: the share of these cache hits at which a policy and the baseline "
        "cost the same. A policy that edits old text wins where the cache serves less."
    ),
}
MOST_NAMED = 3


def title(summary: Summary) -> str:
    others = [arm["name"] for arm in summary["arms"] if arm["name"] != summary["baseline"]]
    if not others:
        return f"{summary['baseline']} on {summary['model']}"
    named = counted(len(others), "arm") if others[MOST_NAMED:] else ", ".join(others)
    return f"{named} against {summary['baseline']}, on {summary['model']}"


def describe_policy(text: str) -> str:
    """A built-in policy's own first line, with the values of its settings filled in."""
    return " Then: ".join(map(_describe_link, links(text)))


def _describe_link(text: str) -> str:
    if ".py:" in text:
        return "A policy of your own."
    name, _, given = re.sub(r"^mask-([0-9]+):?", r"mask:keep=\1,", text).partition(":")
    if not (policy := next((p for p in describe_built_in() if p["name"] == name), None)):
        return "A policy that this release does not have."
    values = policy["settings"] | dict(re.findall(r"(\w+)\s*=\s*([^,]+)", given))
    return re.sub(r"`(\w+)`", lambda word: str(values.get(word[1], word[1])), policy["summary"])
