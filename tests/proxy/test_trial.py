"""A trial: the proxy's lots, and the statistics of its report."""

import json
import time
import uuid
from contextlib import suppress

import httpx
import numpy as np
import pytest
from helpers import conversation, lines
from proxying import ARMS, proxy, talk, upstream, with_a_cache
from scipy.optimize import brentq
from starlette.responses import JSONResponse

from rig.core.messages import Usage
from rig.record.unedited import Relayed, Unedited
from rig.results.trial import Family, compare
from rig.wire.providers import Rules

CUTTING_POLICY = """
def cut(history):
    for i in history.observations:
        history[i]["content"] = "omitted"
    return history
"""


def trimmed(server):
    """Whether each conversation's last request was, in order."""
    last = {body["messages"][1]["content"]: body for body in server.bodies()}
    return ["omitted" in json.dumps(body) for body in last.values()]


@pytest.mark.lengthy
def test_each_conversation_keeps_its_lot_and_the_report_finds_the_saving(tmp_path, cli):
    with upstream() as server:
        server.instead = with_a_cache(server)
        with proxy(server.url, tmp_path / "run", *ARMS) as first:
            for number in range(60):
                talk(first.url, number)
        lots = trimmed(server)
        server.requests.clear()
        with proxy(server.url, tmp_path / "run", *ARMS) as second:
            for number in range(20):
                talk(second.url, number, turns=1)
        assert trimmed(server) == lots[:20]
    eager, trim = first.summary["trial"]["arms"]
    assert (eager["conversations"], trim["conversations"]) == (lots.count(False), lots.count(True))
    assert eager["acted"] == eager["conversations"] > 10
    truth = 1 - (trim["cost"] / trim["conversations"]) / (eager["cost"] / eager["conversations"])
    assert trim["saving"] == pytest.approx(truth, abs=0.01)
    assert trim["saving_on_same_turns"] == pytest.approx(truth, abs=0.06)
    assert trim["more_calls"] == pytest.approx(0, abs=1e-9)
    assert first.summary["recommendation"]["advice"] == "trial"
    assert not first.summary["warnings"]
    assert second.summary["trial"]["arms"][0]["conversations"] == eager["conversations"]
    assert "a trial grades nothing" in cli("report", "run").text
    assert cli("bundle", "run", "--out", "b.zip").status == 0
    assert cli("report", "b.zip", "--json").json["trial"] == second.summary["trial"]
    live = cli("predict", "run", *ARMS, "--live", "run", "--json").json
    assert live["recommendation"]["advice"] == "trial"
    assert live["recommendation"]["next"].startswith("rig run quality")


def trial_whose_edits_get(status, folder, cli, arms=ARMS):
    """The summary of a trial against a server that fails every edited request, and their count."""
    with upstream() as server:
        answer = with_a_cache(server)

        async def fail_edits(*asgi):
            if b"omitted" in server.requests[-1].data:
                return await JSONResponse({"error": "no"}, status)(*asgi)
            await answer(*asgi)

        server.instead = fail_edits
        with proxy(server.url, folder, *arms) as running:
            for number in range(50):
                with suppress(httpx.HTTPStatusError):  # The agent gives up.
                    talk(running.url, number, turns=2)
        failed = sum(b"omitted" in request.data for request in server.requests)
    return cli("report", folder, "--json").json, failed


@pytest.mark.lengthy
def test_a_policy_that_makes_the_agent_give_up_has_no_saving(tmp_path, cli):
    (tmp_path / "mine.py").write_text(CUTTING_POLICY)
    arms = ("--policy", "eager", "--policy", "mine.py:cut")
    summary, failed = trial_whose_edits_get(500, tmp_path / "run", cli, arms)
    eager, trim = summary["trial"]["arms"]
    assert (eager["errors"], trim["errors"], trim["broke_off"]) == (0, failed, failed)
    assert trim["saving"] is None
    assert summary["recommendation"]["advice"] == "keep"
    assert f"{failed} conversations ended in a failed request" in cli("report", "run").text
    assert "never changed a prompt" not in str(summary["warnings"])
    assert "did worse in your live run" in cli("predict", "run", *arms, "--live", "run").text
    reversed_roles = cli("report", "run", "--baseline", trim["name"], "--json").json
    assert reversed_roles["trial"]["arms"][0]["not_compared"] == "baseline_breaks_off"
    assert reversed_roles["recommendation"]["advice"] is None
    assert "no patches to grade" in cli("grade", "run").err


@pytest.mark.lengthy
def test_a_trial_whose_edits_are_all_refused_is_not_worth_going_on_with(tmp_path, cli):
    summary, refused = trial_whose_edits_get(400, tmp_path / "run", cli)
    _, trim = summary["trial"]["arms"]
    assert (trim["errors"], trim["broke_off"]) == (refused, 0)
    assert "This trial does not test" in summary["recommendation"]["answer"]
    assert "--live needs" in cli("predict", "run", *ARMS, "--live", "run").err


@pytest.mark.lengthy
def test_a_call_that_was_cut_short_is_in_a_trials_cost(tmp_path, cli):
    with upstream() as server:
        server.instead = with_a_cache(server)
        with proxy(server.url, tmp_path / "run", *ARMS) as running:
            for number in range(4):
                talk(running.url, number)
    file = tmp_path / "run/calls.jsonl"
    calls = lines(file)
    for call in calls:
        call["error"] = "the client left" if call["call"] == 2 else None
    file.write_text("".join(f"{json.dumps(call)}\n" for call in calls))
    whole = running.summary["trial"]["arms"]
    cut_short = cli("report", "run", "--json").json["trial"]["arms"]
    assert [arm["cost"] for arm in cut_short] == [arm["cost"] for arm in whole]
    assert sum(arm["calls"] for arm in cut_short) == len(calls) - 4
    bill = cli("explain", "run", "--json").json["billed"]
    assert bill["prompt_tokens"] == sum(call["prompt_tokens"] for call in calls)


@pytest.mark.parametrize("agent", ["claude", "metadata", "codex", "opencode"])
@pytest.mark.lengthy
def test_a_sub_agent_has_its_parents_policy(tmp_path, agent):
    with upstream() as server, proxy(server.url, tmp_path / "run", *ARMS) as running:
        for number in range(0, 16, 2):
            own, child = str(uuid.uuid4()), str(uuid.uuid4())
            parents, childs = {
                "claude": [{"headers": {"x-claude-code-session-id": own}}] * 2,
                "metadata": [{"metadata": {"user_id": json.dumps({"session_id": own})}}] * 2,
                "codex": [
                    {"headers": {"thread-id": own}},
                    {"headers": {"thread-id": child, "x-codex-parent-thread-id": own}},
                ],
                "opencode": [
                    {"headers": {"x-session-affinity": own}},
                    {"headers": {"x-session-affinity": child, "x-parent-session-id": own}},
                ],
            }[agent]
            talk(running.url, number, 1, **parents)
            talk(running.url, number + 1, 1, **childs)
    assert trimmed(server)[::2] == trimmed(server)[1::2]
    assert sum(arm["conversations"] for arm in running.summary["trial"]["arms"]) == 8


@pytest.mark.lengthy
def test_an_unnamed_sub_agent_is_known_by_the_brief_that_it_was_given(tmp_path):
    brief = "Find out where the port is set, and report the file."
    call = {"name": "task", "arguments": json.dumps({"prompt": brief})}
    reply = {"role": "assistant", "content": "", "tool_calls": [{"id": "c", "function": call}]}
    usage = {"prompt_tokens": 9, "completion_tokens": 1, "cached_tokens": 0}
    with upstream() as server:
        for tasks in (["Fix it."], [f"Be careful.\n{brief}", "Another task."]):  # with a restart
            with proxy(server.url, tmp_path / "run", *ARMS) as running:
                server.instead = JSONResponse({"choices": [{"message": reply}], "usage": usage})
                for task in tasks:
                    talk(running.url, 0, 0, task=task)
    parent, child, other = (line["family"] for line in lines(tmp_path / "run/trial.jsonl"))
    assert parent == child != other


@pytest.mark.lengthy
def test_a_recording_with_edits_is_predicted_as_if_it_had_none(tmp_path, cli):
    with upstream() as server:
        server.instead, ran = with_a_cache(server), {}
        for policy in ("eager", "mask-2"):
            with proxy(server.url, tmp_path / policy, "--policy", policy) as running:
                talk(running.url, 0, turns=8)
            ran[policy] = running.summary["arms"][0]
    found = cli("predict", "mask-2", "--policy", "mask-2", "--json")
    assert not found.json["as_it_ran"]
    for key in ("prompt_tokens", "cached_tokens"):
        assert found.arms["eager"][key] == pytest.approx(ran["eager"][key], rel=0.1)


@pytest.mark.lengthy
def test_every_arm_notes_when_a_pause_would_make_a_policy_act(tmp_path):
    arms = "--policy", "eager", "--policy", "thrifty:keep=1", "--expiry", "0.5"
    messages, _ = conversation([(f"cat {i}", 0, "word " * 1500) for i in range(2)])
    with upstream() as server, proxy(server.url, tmp_path / "run", *arms) as running:
        for length in (2, 4, 6):
            time.sleep(0.6 * (length == 6))
            for number in range(8):
                asked = [
                    messages[0],
                    {"role": "user", "content": f"Task {number}."},
                    *messages[2:length],
                ]
                body = {"model": "claude-sonnet-4-6", "messages": asked}
                httpx.post(f"{running.url}/v1/chat/completions", json=body).raise_for_status()
    assert [line["acts"] for line in lines(tmp_path / "run/trial.jsonl")][-8:] == [True] * 8
    assert 0 < sum(trimmed(server)) < 8


@pytest.mark.parametrize(("pause_s", "cached"), [(100, 20_000), (400, 0)])
def test_an_edit_is_not_blamed_for_a_cache_that_had_expired(pause_s, cached):
    unedited = Unedited(hit_rate=1)
    unedited.of(Relayed(Usage(20_000, 0, 1), 20_000, 20_000, 1000, Rules(expiry_s=300)))
    found = unedited.of(
        Relayed(Usage(6000, 0, 1), 21_000, 6000, 1000 + pause_s, Rules(expiry_s=300))
    )
    assert found == Usage(21_000, cached, 1)


def test_the_same_policy_twice_is_no_trial(cli):
    ran = cli("proxy", "--upstream", "http://127.0.0.1:9", "--policy", "trim", "--policy", "trim")
    assert (ran.status, "twice" in ran.err) == (2, True)


def lognormal(spread):
    return lambda random, count: 30 * np.exp(spread * random.standard_normal(count))


def mostly_short(random, count):
    return np.where(random.random(count) < 0.1, 250, 20) * random.uniform(0.7, 1.3, count)


LENGTHS = {"alike": lognormal(0.3), "spread": lognormal(1), "mostly short": mostly_short}
# Each gives the calls that a policy adds to conversations of these lengths, up to a factor.
LENGTHENINGS = {
    "all alike": lambda random, calls: calls,
    "only the longest tenth": lambda random, calls: calls * (calls > np.quantile(calls, 0.9)),
    "the longer, the more": lambda random, calls: calls**2,
    "one in twenty loops": lambda random, calls: 1.0 * (random.random(len(calls)) < 0.05),
    "only the short": lambda random, calls: 1.0 * (calls < np.median(calls)),
}
ACTS_AFTER = 10


def cost_of(calls):
    """A call costs more as the history grows."""
    return calls + calls**2 / 100


def population(lengths, lengthening, loss, per_call=0.75):
    """Conversations' calls with and without a policy. It makes each call cheaper, and adds so many
    that the whole bill rises by `loss`."""
    random = np.random.default_rng(0)
    calls = LENGTHS[lengths](random, 50_000)
    added = LENGTHENINGS[lengthening](random, calls) * (calls > ACTS_AFTER)
    before = cost_of(np.minimum(calls, ACTS_AFTER))

    def cost(factor):
        return before + per_call * (cost_of(calls + factor * added) - before)

    factor = brentq(lambda each: cost(each).sum() / cost_of(calls).sum() - 1 - loss, 0, 1e4)
    return {"a": (calls, cost_of(calls)), "b": (calls + factor * added, cost(factor))}, before


def drawn(random, count, arms, before):
    for which in random.integers(len(before), size=count):
        arm = "ab"[random.integers(2)]
        calls, cost = (each[which] for each in arms[arm])
        counts = {"calls": int(calls) + 1, "calls_before": min(int(calls), ACTS_AFTER)}
        yield Family(arm, cost, cost, before=before[which], acted=calls > ACTS_AFTER, **counts)


def judged(families):
    return compare(*([f for f in families if f.arm == arm] for arm in "ab"), 0.05)


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("lengthening", LENGTHENINGS)
@pytest.mark.lengthy
def test_a_losing_policy_is_seldom_called_a_saving_at_any_look(lengths, lengthening, everything):
    random = np.random.default_rng(1)
    conversations = population(lengths, lengthening, loss=0.08)
    trials = 200 if everything else 20
    called_a_saving = 0
    for _ in range(trials):
        families = list(drawn(random, 400, *conversations))
        looks = [*range(10, 100, 5), *range(100, 401, 30)]
        called_a_saving += any(judged(families[:n])["settled"] == "saves" for n in looks)
    print(f"{lengths}, {lengthening}: {called_a_saving} of {trials}")
    assert called_a_saving <= 0.05 * trials


@pytest.mark.parametrize("lengthening", ["all alike", "only the longest tenth"])
def test_a_saving_is_one_of_total_dollars(lengthening):
    conversations = population("alike", lengthening, loss=0.08)
    found = judged(list(drawn(np.random.default_rng(0), 60_000, *conversations)))
    assert (found["settled"], found["saving"]) == ("loses", pytest.approx(-0.08, abs=0.015))


def test_it_says_about_how_many_more_conversations_would_settle_it():
    conversations = population("alike", "all alike", loss=-0.12)
    families = list(drawn(np.random.default_rng(1), 9000, *conversations))
    early = judged(families[:80])
    assert not early["settled"]
    assert judged(families[: 4 * (80 + early["conversations_to_settle"])])["settled"] == "saves"
