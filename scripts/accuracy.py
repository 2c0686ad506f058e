"""Writes docs/accuracy.md: each prediction's error on data that it was not fitted to.

Usage: accuracy.py DATA [LOGS...]

DATA is the folder of reference data. LOGS are the providers' logs that were kept out of it.
"""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean

import fit_cards
import fit_providers
import interval_coverage
import pandas as pd
from our_steps import layout_of, tokens_of

import rig
from rig.cache.scheduler import Scheduler
from rig.results.expected import Rate

Row = tuple[str, str, str, str]
PROVIDERS = {
    "anthropic": "Anthropic",
    "openai": "OpenAI",
    "gemini": "Gemini",
    "deepseek": "DeepSeek",
}
# In the names of The Complexity Trap's runs: each agent and model, and then each policy.
AGENTS = ("flash-agent", "flash_thinking", "32B_thinking", "480B_A35B", "qwen3-32b", "maxiter")
LIVE = {
    "eager": r"baseline_raw|raw_agent-run",
    "mask-10": r"baseline_N_1_M_10|observation_masking-observation",
    "summary": r"summaries-t_0-N_21_M_10_openhands|summary_N_21_M_10-summarizer",
}
PAGE = """# How far to trust each figure

Each row holds a prediction against data that others made, and that it was not fitted to unless the
row says so. `python scripts/accuracy.py DATA LOGS` writes this page.

| We predict | Held against | Error | Never checked |
| --- | --- | --- | --- |
{rows}

**The rig has not been run on a GPU.** Its meter is tested on known power curves. SGLang, Docker,
SWE-bench's official images, the bundled Qwen models and the providers behind the proxy have been
met only as stand-ins. `rig verify` tests your own set-up.

A policy's predicted bill has been held only against a stand-in with the same rules, by
`scripts/proxy_bills.py`. The form of the providers' rules was chosen on the fitted logs. The rate
of redone work comes from the `mask-10` row alone, but that way of setting it was chosen with the
deletions' results in view.

## The data

- Providers' calls: the public logs of entireio/cli, EntityProcess/agentv and mini-swe-agent runs.
  Of a conversation's several logs, the longest is taken.
- Runs on GPUs: LLMServingSim, by the CASYS Lab at KAIST, and the ML.ENERGY leaderboard.
- Live calls: "The Complexity Trap". Deletions: "The Hidden Costs of Forgetting" (arXiv 2610.35496),
  at second hand.
- The 88 trajectories: mini-swe-agent with deepseek-chat, by XieZhiliang, in
  [SWE-agent/mini-swe-agent#816](https://github.com/SWE-agent/mini-swe-agent/pull/816).
"""


def hits(data: Path) -> Iterator[Row]:
    equal = []
    for line in map(json.loads, (data / "vllm-scheduler-truth.jsonl").read_text().splitlines()):
        if "groups" in line:
            scheduler = Scheduler(layout_of(line | {"loose_checkpoints": False}))
            continue
        prompt, output = tokens_of(line["prompt"]), tokens_of(line["output"])
        equal.append(scheduler.request(prompt, output, line["cache_salt"]) == line["cached_tokens"])
    error = f"{sum(equal):,} of {len(equal):,} calls are exact"
    yield "Hits on vLLM", "Its scheduler's answers", error, "A hybrid on a card; the offload tier"


def bills(data: Path, logs: list[str]) -> Iterator[Row]:
    for name, score in fit_providers.scores(data / "provider-calls", logs).items():
        against, errors = "Each half of its logs, fitted on the other", score["halves"]
        if "error" in score:
            against, errors = f"{score['logs']:,} other logs, without their hits", [score["error"]]
        error = " and ".join(f"{each:+.1%}" for each in errors)
        yield f"{PROVIDERS[name]}'s input bill", against, error, "Under a policy"


def cards(data: Path) -> Iterator[Row]:
    scores = fit_cards.scores(data / "gpu-runs")
    for name, run in scores["times"].items():
        card, _, model = name.partition("-")
        error = f"Latency {run['latency']:+.0%}, throughput {run['throughput']:+.0%}"
        against = f"{model} on {run['cards']} x {card}, left out of the fit"
        yield "Seconds, by `--card`", against, error, "Packed weights; hybrids"
    power = scores["power"]
    against = f"{power['rows']} rows on A100 and H100, each model left out in turn"
    error = f"Median {power['median']:.0%}, with {power['inside']:.0%} inside the interval"
    yield "Joules, given a step's seconds", against, error, "Other cards; long prefills"


def extra_calls(data: Path, trajectories: Path) -> Iterator[Row]:
    files = sorted((data / "live-policies").glob("experiment_*.csv"))
    turns = pd.concat(map(pd.read_csv, files)).groupby("experiment")["turn_count"].mean()
    live = {
        policy: [turns.filter(like=agent).filter(regex=name).item() for agent in AGENTS]
        for policy, name in LIVE.items()
    }
    arms = rig.predict(
        trajectories, policies=list(LIVE), settings={"engine.version": "0.36.0"}
    ).arms
    for policy in ("mask-10", "summary"):
        real = [ours / theirs for ours, theirs in zip(live[policy], live["eager"], strict=True)]
        more, usual = (
            arms["expected_extra_calls"][policy] / arms["calls"]["eager"],
            geometric_mean(real) - 1,
        )
        against = f"Six live agents, at {min(real) - 1:+.0%} to {max(real) - 1:+.0%}"
        against += ". **The rate is fitted here**" * (policy == "mask-10")
        error = f"{more:+.0%} expected, and {usual:+.0%} on average"
        yield f"Extra calls under `{policy}`", against, error, "Claude Code; Codex"
        print(f"The rate that {policy} implies: {Rate().usual * usual / more:.1f}")


def deletions(trajectories: Path) -> Iterator[Row]:
    amounts = {"tokens": "25/50/75", "turns": "25/50/75/100"}
    policies = [
        f"forget:scope=reasoning/output/both,unit={u},amount={a},delay=0/2"
        for u, a in amounts.items()
    ]
    results, counts = (
        rig.predict(trajectories, policies=policies, settings={"engine.version": "0.36.0"}),
        [],
    )
    for prices in ("flat", "cached"):
        priced = results.priced(prices)
        counts.append((priced.contrasts["delta_expected_cost"] < 0).sum())
    clearly = sum(high < 0 for _, high in priced.contrasts["delta_expected_cost_ci"])
    print(priced.summary["recommendation"]["answer"])
    error = f"{counts[0]} and {counts[1]} expected. Of the latter, {clearly} clearly"
    against = "A live study: 26 at `flat` prices, and none at `cached`"
    yield "Which of 42 deletions save", against, error, "On that study's own agent"


def intervals() -> Iterator[Row]:
    designs = interval_coverage.DESIGNS.values()
    held = [
        n for each in designs for n in interval_coverage.coverage(each, "jackknife", 1000).values()
    ]
    error = f"They hold the truth {min(held):.0%} to {max(held):.0%} of the time"
    yield "95% intervals", "Our own simulated studies of 10 to 100 tasks", error, "Real repeats"


if __name__ == "__main__":
    data = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as name:
        shutil.unpack_archive(data / "trajectories/mini-v2-deepseek.tar.xz", folder := Path(name))
        rows = [*hits(data), *bills(data, sys.argv[2:]), *cards(data), *extra_calls(data, folder)]
        rows += [*deletions(folder), *intervals()]
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    (Path(__file__).parents[1] / "docs/accuracy.md").write_text(PAGE.format(rows=table))
