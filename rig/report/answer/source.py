"""Says how a run's figures came about: measured or predicted, for which model, cache and load."""

from typing import Any

from rig.core.grammar import counted
from rig.record.reader import Record
from rig.report.glossary import model_of
from rig.results.document import Summary

SOURCES = {
    "measured": "measured on live attempts",
    "scripted": "measured while a script plays the agent",
    "replayed": "measured by sending recorded turns again",
    "predicted": "predicted from recorded turns",
}
# The words before "cache", by the kinds of attention layer that the model has.
CACHE_KINDS = {
    frozenset[str](): "a",
    frozenset({"full"}): "a full-attention",
    frozenset({"window"}): "a sliding-window",
}
OWN_CACHE = "the engine's own cache"
DEFAULT_BLOCK_TOKENS = 16  # This is vLLM's default.


def about_source(summary: Summary, record: Record) -> str:
    """Return a sentence on how the figures came about, and for which model and load."""
    model = model_of(summary).rpartition("/")[2]
    if summary["own_provider"]:
        logs = counted(summary["arms"][0]["attempts"], "conversations")
        return f"This is predicted from the provider's counts for {logs} of your agent, on {model}."
    load = _describe_load(summary, record)
    setup = record.manifest.setup
    if setup and setup.conditions.get("device") == "cpu":
        model += " on a CPU"
    text = f"This is {SOURCES[summary['source']]}, with {model} and {load}"
    if summary["estimated_for"]:
        text += f", with seconds and joules estimated for {summary['estimated_for']}"
    return f"{text}."


def _describe_load(summary: Summary, record: Record) -> str:
    """Return the number of agents and the cache in words, leaving out what a sweep varies."""
    swept = summary["sweep"]["over"] if summary["sweep"] else None
    cache = _describe_cache(summary, record, is_size_swept=swept == "blocks")
    if summary["rho"] < 1 and swept != "rho":
        cache += f", which a call keeps with a chance of {summary['rho']:g}"
    if swept == "concurrency":
        return cache
    agents = "one attempt at a time" if summary["agents"] else "one agent at a time"
    if summary["concurrency"] > 1:
        agents = f"{summary['concurrency']} agents at once"
    return agents if cache == OWN_CACHE else f"{agents} and {cache}"


def _describe_cache(summary: Summary, record: Record, is_size_swept: bool) -> str:
    """Return the kind and size of the run's cache in words, as far as they are known."""
    setup = record.manifest.setup
    layout: dict[str, Any] = setup.details.get("layout", {}) if setup else {}
    if hosted := layout.get("hosted"):
        return f"a provider's cache that expires after {hosted['expiry_s']:g} s"
    if layout.get("caching") is False:
        return "no prefix cache"

    kind = CACHE_KINDS.get(frozenset(layout.get("groups", ())), "a hybrid")
    if is_size_swept:
        return f"{kind} cache"
    blocks = summary["blocks"] or layout.get("blocks")
    if blocks:
        block_size = counted(layout.get("block_size", DEFAULT_BLOCK_TOKENS), "tokens")
        return f"{kind} cache of {blocks:,} blocks of {block_size}"
    if summary["source"] == "predicted":
        return f"{kind} cache that never fills"
    return OWN_CACHE
