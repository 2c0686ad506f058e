"""Two saved readings of a vLLM's /metrics, and what happened between them."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from rig.core.errors import BadInput
from rig.core.files import read_text

QUERIES, HITS = "vllm:prefix_cache_queries_total", "vllm:prefix_cache_hits_total"
EXTERNAL_HITS = "vllm:external_prefix_cache_hits_total"


@dataclass(frozen=True)
class Served:
    hit_rate: float
    prompt_tokens: int
    cache: dict[str, str]
    """The labels of vllm:cache_config_info."""


def between(first: Path, second: Path) -> Served:
    (before, _), (after, cache) = _read(first), _read(second)
    queries, hits, external = (
        after[name] - before[name] for name in (QUERIES, HITS, EXTERNAL_HITS)
    )
    born = "vllm:prefix_cache_queries_created"
    if queries <= 0 or not 0 <= hits <= queries or before[born] != after[born]:
        raise BadInput(
            f"{second} does not go on from {first}. Give the earlier reading first, with traffic "
            "and no restart of the server between them."
        )
    return Served((hits + external) / queries, int(queries), cache)


def _read(file: Path) -> tuple[Counter[str], dict[str, str]]:
    totals, cache = Counter[str](), dict[str, str]()
    lines = (line.strip() for line in read_text(file).splitlines())
    wanted = "".join(f"{line}\n" for line in lines if line.startswith("vllm:"))
    try:
        for family in text_string_to_metric_families(wanted):
            for sample in family.samples:
                totals.update({sample.name: sample.value})
                cache = sample.labels if sample.name == "vllm:cache_config_info" else cache
    except (ValueError, IndexError) as error:
        raise BadInput(f"{file} is damaged or cut off: {error}") from None
    if QUERIES not in totals or HITS not in totals:
        raise BadInput(f"{file} lacks {QUERIES} or {HITS}. Save it with: curl URL/metrics > FILE")
    return totals, cache
