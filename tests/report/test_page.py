"""The report's page, in a real browser, and its exports."""

import csv
import itertools
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlencode

import httpx
import pytest
from billing import claude_log, saved
from fakes import FakeCard, install_cards
from helpers import conversation, eventually, lines, write_recordings
from made_up_run import write_made_up_run
from playwright.sync_api import expect, sync_playwright
from proxying import ARMS, proxy, talk, upstream, with_a_cache
from starlette.responses import Response
from test_capacity import profile  # noqa: F401

from rig.core.messages import Exchange
from rig.record.folder import RunFolder
from rig.record.load import read_record
from rig.record.schema import MANIFEST, ArmEntry, Attempt, Call, Manifest, Start, TaskEntry
from rig.record.sharing.redacted_record import RedactedRecord
from rig.report.api import load
from rig.report.charts.images import _Painter, draw
from rig.report.glossary import TERMS, describe_policy, title
from rig.report.page.viewer import pack_attempts

HOSTILE = "</script></pre><script>window.ran = 1</script><img src=a onerror=window.ran=1>"
ARM = "=1+1 <b>$a_$</b> | 字&#"
MANY = ["eager", *(f"mask:scope=reasoning,unit=tokens,amount={n},delay=0" for n in range(42))]
PHONE = {"width": 390, "height": 800}
DRAWN = "name => Chart.getChart(document.getElementById(name).querySelector('canvas')).data"


@pytest.fixture(scope="module")
def chromium():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("there is no Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(chromium):
    """Opens a file, and holds at the end that nothing was logged and nothing else was fetched."""
    trouble = []
    with chromium.new_context(offline=True) as context:
        page = context.new_page()
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or trouble.append(r.url))

        def open_page(file, **address):
            page.goto(f"{Path(file).absolute().as_uri()}#{urlencode(address)}")
            return page

        yield open_page
    assert trouble == []


@pytest.fixture
def hostile(cli, tiny):
    Path("logs").mkdir()
    for number in range(3):
        messages, _ = conversation([("cat a.html", 0, HOSTILE * (number + 2))] * (5 + number))
        Path(f"logs/<i>{number}.json").write_text(json.dumps(messages))
    arms = json.dumps(["eager", {"name": ARM, "policy": "mask-1"}])
    options = ("--model", tiny, "--set", f"arms={arms}", "--rho", "0/1", "--out", "run")
    assert cli("predict", "logs", *options).status == 0


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    folder = write_made_up_run(tmp_path_factory.mktemp("many"), 3, MANY)
    load(folder).write_html(folder / "report.html")
    return folder


def recorded(task, arm, rho=1):
    """An attempt's lines of calls.jsonl."""
    attempts = lines("run/attempts.jsonl")
    (mine,) = (a for a in attempts if (a["task"], a["arm"], a["rho"]) == (task, arm, rho))
    return [call for call in lines("run/calls.jsonl") if call["attempt_id"] == mine["attempt_id"]]


def counts(calls):
    prompt, cached, output = (
        sum(call[f"{kind}_tokens"] for call in calls) for kind in ("prompt", "cached", "output")
    )
    return [prompt, cached, prompt - cached, output]


def expect_call(page, task, arm, number):
    """The menus name it, and the figures are those of calls.jsonl."""
    figures = [f"{count:,}" for count in counts([recorded(task, arm)[number - 1]])]
    expect(page.locator(".call-figures dd")).to_have_text(figures)
    expect(page.locator(".call h3")).to_have_text(f"Call {number}")
    expect(page.locator("#task")).to_have_value(task)
    expect(page.locator("#arm")).to_have_value(arm)


def write_calls(folder, calls, **fields):
    """One attempt, from each call's words (None for no text), prompt and cached tokens and more."""
    arm = ArmEntry(name="a", policy="eager", settings={}, fingerprint="", edits=False)
    manifest = Manifest(
        name="made-up",
        source="measured",
        study={"model": "none"},
        fingerprint="",
        fingerprinted={},
        arms=[arm],
        tasks=[TaskEntry(id="t", repo="r")],
        setup=Start(start="s", start_s=0, conditions={"engine": "none"}),
    )
    same = {"attempt_id": "x", "block": "b", "arm": "a", "task": "t", "source": "measured"}
    same |= {"start_s": None, "end_s": None}
    ending = {"repeat": 1, "status": "Completed", "valid": True, "tool_s": None}
    attempt, exchanges = Attempt(**same, **ending, calls=len(calls), **fields), []
    with RunFolder(folder) as writer:
        writer.save(MANIFEST, manifest.model_dump_json())
        for number, (words, prompt, cached, *more) in enumerate(calls, 1):
            line = {"call": number, "kind": "agent", **(more[0] if more else {})}
            messages = [{"role": "user", "content": word} for word in words or ""]
            exchanges.append(Exchange(messages, line.get("tools"), history=len(messages)))
            tokens = {"prompt_tokens": prompt, "cached_tokens": cached, "output_tokens": 1}
            writer.append(Call(**same, **line, **tokens))
        if any(exchange.prompt for exchange in exchanges):
            attempt.trajectory = writer.save_trajectory(attempt, dict, exchanges)
        writer.append(attempt)
    load(folder).write_html(folder / "report.html")
    return folder / "report.html"


def marks(page):
    expect(page.locator(".call-figures").first).to_be_visible()
    return page.locator(".call-list a").evaluate_all(
        "links => links.map(a => [...a.querySelectorAll('.mark')].map(m => m.textContent).join())"
    )


@pytest.mark.lengthy
def test_the_page_answers_first_and_explains_its_terms(cli, recordings, visit):
    arms = ("--policy", "mask-2", "--policy", "trim:head=9,tail=9", "--prices", "cached")
    summary = cli("predict", *recordings, *arms, "--out", "run", "--json").json
    page = visit("run/report.html")
    summary["model"] = Path(summary["model"]).name  # a page names no folder
    assert page.title() == title(summary) == page.locator("h1").inner_text()
    expect(page.locator("main p").first).to_have_text(summary["recommendation"]["answer"])
    expect(page.locator("#doubts li")).to_contain_text(summary["recommendation"]["doubts"])
    expect(page.locator("#ranking tbody").last).to_be_in_viewport()
    expect(page.locator("#ranking thead")).to_contain_text("Cost, input-token equivalents")
    ranked = sorted(summary["arms"], key=lambda arm: arm["cost"])
    for row, arm in zip(page.locator("#ranking tbody").all(), ranked, strict=True):
        expect(row).to_contain_text(describe_policy(arm["policy"]))
        expect(row.locator("td").first).to_have_text(f"{arm['cost']:,.0f}")
    expect(page.locator(".winner").first).to_contain_text(summary["recommendation"]["arm"])
    for term in ("cost", "uncached_tokens", "prompt_tokens", "peak_prompt_tokens"):
        expect(page.locator("#answer").get_by_text(TERMS[term])).to_have_count(1)


@pytest.mark.lengthy
def test_a_link_to_a_call_outlasts_back_and_reload(hostile, visit):
    first, second = "<i>1.json", "<i>2.json"
    page = visit("run/report.html", view="calls", task=first, arm=ARM, run="ρ = 1", call=4)
    expect_call(page, first, ARM, 4)
    page.select_option("#task", second)
    expect_call(page, second, ARM, 4)
    page.select_option("#arm", "eager")
    expect_call(page, second, "eager", 4)
    page.locator(".call-list a").nth(1).click()
    expect_call(page, second, "eager", 2)
    for earlier in ((second, "eager", 4), (second, ARM, 4), (first, ARM, 4)):
        page.go_back()
        expect_call(page, *earlier)
    page.reload()
    expect_call(page, first, ARM, 4)

    page.select_option("#task", second)
    page.get_by_role("link", name="Answer").click()
    expect(page.locator("#calls")).to_be_hidden()
    page.get_by_role("link", name="Calls").click()
    page.goto("about:blank")
    page.go_back()
    expect_call(page, second, ARM, 4)

    page.locator(".call-list [aria-current]").press("ArrowDown")
    expect_call(page, second, ARM, 5)
    page.keyboard.press("End")
    expect_call(page, second, ARM, last := len(recorded(second, ARM)))
    page.select_option("#task", first)  # a shorter one
    expect(page.locator(".side .warning")).to_contain_text(f"no call {last}")
    page.select_option("#task", second)
    expect_call(page, second, ARM, last)

    visit("run/report.html", view="calls", task="of another run")
    expect(page.locator(".side .warning")).to_contain_text("no calls for this task")
    expect(page.locator("#task")).to_have_value("of another run")
    expect(page.locator(".call-figures, #totals td")).to_have_count(0)


@pytest.mark.lengthy
def test_two_policies_side_by_side_and_text_stays_text(hostile, visit):
    task = "<i>0.json"
    page = visit(
        "run/report.html", view="calls", task=task, arm=ARM, beside="eager", run="ρ = 1", call=3
    )
    ours, theirs = (counts(recorded(task, arm)) for arm in (ARM, "eager"))
    expect(page.locator("#totals tbody tr")).to_have_count(3)
    rows = [row.locator("td").all_inner_texts() for row in page.locator("#totals tbody tr").all()]
    shown = [[int(cell.replace(",", "")) for cell in row[:4]] for row in rows]
    assert shown == [ours, theirs, [a - b for a, b in zip(ours, theirs, strict=True)]]
    calls = len(recorded(task, ARM))
    assert marks(page) == ["", "", *["edit"] * (calls - 2), *[""] * calls]
    expect(page.locator(".break.changes")).to_contain_text("From message 4 on")
    expect(page.locator(".diff .come")).to_have_text("+ Old environment output: (1 lines omitted)")
    expect(page.locator(".messages").last).to_contain_text(HOSTILE)
    page.select_option("#run", "ρ = 0")
    expect(page.locator(".break.eviction")).to_have_count(2)
    assert marks(page)[calls:] == ["", *["eviction"] * (calls - 1)]

    page.get_by_role("link", name="Charts").click()
    page.locator("#break_even canvas").hover()
    expect(page.locator("#break_even .readout")).to_contain_text(ARM)
    page.locator("[id='calls.prompt'] canvas").press("End")
    longest = recorded("<i>2.json", "eager", 0)[-1]["prompt_tokens"]
    expect(page.locator("[id='calls.prompt']")).to_contain_text(
        f"eager: {longest:,}, from 1 attempt"
    )
    drawn = page.evaluate(DRAWN, "calls.prompt")["datasets"][-1]
    assert [point["y"] for point in drawn["data"]] == [3] * calls + [2, 1]
    assert page.evaluate("window.ran") is None
    assert page.locator("b, i, img").count() == 0


@pytest.mark.lengthy
def test_an_edit_is_told_from_an_eviction(tmp_path, visit):
    tools = {"tools": [{"type": "function"}]}
    calls = [
        ("a", 500, 0),
        ("ab", 2000, 496),
        ("abc", 3000, 1920),
        ("abcd", 4000, 1024),
        ("z", 9, 0, {"kind": "policy"}),
        ("aXcde", 4000, 1024),
        ("aXcdef", 5000, 3968),
        ("aXcdefg", 6000, 0, tools),
        ("aXcdefgh", 7000, None, tools),
    ]
    page = visit(write_calls(tmp_path / "text", calls), view="calls", call=9)
    assert marks(page) == ["", "", "", "eviction", "", "edit", "", "edit", ""]
    expect(page.locator(".call-figures dd")).to_have_text(["7,000", "unknown", "unknown", "1"])
    expect(page.locator("#totals td").nth(2)).to_have_text("unknown")

    visit(write_calls(tmp_path / "bare", [(None, *call[1:]) for call in calls]), view="calls")
    assert marks(page) == ["", "", "", "miss", "", "miss", "", "miss", ""]
    expect(page.locator(".call")).to_contain_text("not in the record")
    # The model of the cache expected no more hits, so the template or the cache's rules are why.
    visit(write_calls(tmp_path / "checked", calls[:4], missed_hits=0), view="calls")
    assert marks(page)[-1] == "miss"


def test_sub_agents_and_forks_are_a_tree(tmp_path, visit):
    search = {"conversation": "search", "parent": "main", "kind": "policy"}
    calls = [
        ("a", 2000, 0),
        ("s", 2000, 0, search),
        ("sf", 3000, 2000, {"conversation": "<b>fork", "parent": "search"}),
        ("st", 2500, 0, search),
        ("ab", 3000, 2000),
    ]
    page = visit(write_calls(tmp_path / "run", calls), view="calls", call=5)
    assert marks(page) == ["", "", "", "eviction", ""]  # each against its own conversation
    expect(page.locator(".messages summary")).to_have_text(["1. user: a", "2. user: b"])
    expect(page.locator(".branch .branch .call-number")).to_have_text(
        ["Call 2", "Call 3", "Call 4"]
    )
    expect(page.locator(".branch .branch .branch a")).to_have_text(
        ["Call 3 1,000 of 3,000 uncached"]
    )
    expect(page.locator(".branch-name").nth(1)).to_have_text("search 2 calls, 4,500 uncached")
    expect(page.locator(".branch-name").last).to_contain_text("<b>fork")


@pytest.mark.lengthy
def test_a_proxys_recording_opens(tmp_path, visit):
    folder = tmp_path / "recording"
    with upstream() as server, proxy(server.url, folder, "--policy", "mask-1") as running:
        for turns in (1, 2, 3, 4):
            server.instead = Response(b"slow down", 429) if turns == 3 else None
            messages, _ = conversation([("cat a.html", 0, HOSTILE * 9)] * turns)
            body = {"model": "m", "messages": messages}
            httpx.post(f"{running.url}/v1/chat/completions", json=body, trust_env=False)
        eventually(lambda: len(lines(folder / Call.file)) == 4)
    load(folder).write_html(tmp_path / "page.html")
    page = visit(tmp_path / "page.html", view="calls", call=4)
    figures = [f"{count:,}" for count in counts(lines(folder / Call.file)[-1:])]
    expect(page.locator(".call-figures dd")).to_contain_text(figures)
    assert marks(page) == ["", "", ""]  # the edits lost no hit that this server would have given
    expect(page.locator(".messages")).to_contain_text(HOSTILE)
    page.select_option("#run", index=1)
    expect(page.locator(".call")).to_contain_text("This call failed: HTTP 429")


@pytest.mark.lengthy
def test_forty_three_arms_on_a_phone(many, visit):
    page = visit(many / "report.html")
    page.set_viewport_size(PHONE)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("#ranking tbody:visible")).to_have_count(8)
    page.get_by_role("link", name="Show all 43 arms").first.click()
    expect(page.locator("#ranking tbody:visible")).to_have_count(43)
    name = page.locator("#ranking tbody th").first
    left = name.bounding_box()["x"]
    assert page.locator("#ranking .scroll").evaluate(
        "box => (box.scrollLeft = 999, box.scrollLeft)"
    )
    assert name.bounding_box()["x"] == left
    for view in ("Answer", "Calls", "Checks", "Details", "Charts"):
        page.get_by_role("link", name=view, exact=True).press("Enter")
        expect(page.locator(f"#{view.lower()} h2, #{view.lower()} h3").first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]

    page.locator("#trade_off canvas").hover()
    expect(page.locator("#trade_off .readout strong").first).to_have_text("33.33")
    legend = page.locator("[id='calls.uncached'] .legend li")
    expect(legend).to_have_count(5)
    expect(legend.first).to_contain_text("eager")
    page.locator("#picker summary").press("Enter")
    box = page.locator("#picker input").last
    box.press("Space")
    expect(legend.last).to_contain_text(box.get_attribute("value"))
    page.reload()
    expect(legend).to_have_count(6)
    page.go_back()
    expect(legend).to_have_count(5)
    expect(box).not_to_be_checked()


@pytest.mark.lengthy
def test_power_and_the_self_checks(on_fake, fake, cli, visit, monkeypatch):
    install_cards(monkeypatch, FakeCard("GPU-a", 100))
    probes = itertools.count(-8)  # they must find a sound cache
    fake.before = lambda body: fake.cache.clear() if next(probes) > 0 else None
    arms = "arms=[eager, {name: again, policy: eager}]"
    on_fake("--set", "meters.gpus=[GPU-a]", "--set", arms, "--max-calls", 4)
    page = visit("run/report.html", view="charts")
    (card,) = page.evaluate(DRAWN, "power")["datasets"]
    assert {point["y"] for point in card["data"]} == {100, None}
    expect(page.locator("#power .legend li")).to_have_count(2)
    assert cli("report", "run", "--export", "out").status == 0
    assert "through NVML on Fake card" in Path("out/methods.md").read_text()
    visit("run/report.html", view="checks")
    expect(page.locator(".check .tag")).to_have_text(["differs", "agrees", "for reference"])
    missed = sum(attempt["missed_hits"] for attempt in lines("run/attempts.jsonl"))
    expect(page.locator(".check").first).to_contain_text(f"missed {missed:,} of")
    assert "power" in [
        d.name for d in draw(load("run").summary, read_record(Path("run")), [Path("run")], [])
    ]


def test_what_was_not_measured_is_not_shown(tmp_path, visit):
    report = write_calls(tmp_path / "run", [("a", 9, 0)])
    page = visit(report, view="checks")
    expect(page.locator(".check .tag")).to_have_text(["not checked"] * 3)
    expect(page.locator("#power, #latency, #break-evens")).to_have_count(0)
    (tmp_path / "run" / Attempt.file).unlink()  # as in a run that has only begun
    load(tmp_path / "run").write_html(tmp_path / "begun.html")
    expect(visit(tmp_path / "begun.html").locator("nav a")).to_have_count(3)


def test_an_arm_without_caching_has_no_evictions(cli, recordings, visit):
    off = "{name: cold, policy: eager, prefix_caching: false}"
    arms = f"arms=[eager, {off}, {{name: both, policy: mask-2, prefix_caching: false}}]"
    assert cli("predict", *recordings, "--set", arms, "--out", "run").status == 0
    page = visit("run/report.html", view="calls", arm="cold")
    assert set(marks(page)) == {""}
    expect(page.locator("#ranking")).to_contain_text("not compared")


def test_invalid_attempts_and_the_providers_totals(cli, recordings, visit):
    cli("predict", *recordings, "--policy", "mask-2", "--out", "run")
    *valid, spoiled = sorted(lines("run/attempts.jsonl"), key=lambda attempt: attempt["arm"])
    spoiled |= {"valid": False, "invalid_reason": HOSTILE}
    Path("run/attempts.jsonl").write_text("".join(json.dumps(a) + "\n" for a in [*valid, spoiled]))
    manifest = json.loads(Path("run", MANIFEST).read_text())
    reported = {"calls_with_usage": 66, "prompt_tokens": 10_000, "cached_tokens": 9000}
    manifest["setup"]["details"]["recordings"] |= reported
    Path("run", MANIFEST).write_text(json.dumps(manifest))
    load("run").write_html("page.html")
    page = visit("page.html", view="checks")
    expect(page.locator("#checks li")).to_contain_text(HOSTILE)
    eager = counts([call for call in lines("run/calls.jsonl") if call["arm"] == "eager"])
    provider = page.locator(".check").last
    expect(provider).to_contain_text("counted 10,000 prompt tokens, 9,000 of them cached")
    expect(provider).to_contain_text("eager has {:,}, {:,} of them cached".format(*eager))
    expect(provider.locator(".tag")).to_have_text("differs")
    visit("page.html", view="calls", task=spoiled["task"], arm=spoiled["arm"])
    page.select_option("#run", index=1)
    expect(page.locator(".side .warning")).to_contain_text(f"counted in no figure: {HOSTILE}")


@pytest.mark.lengthy
def test_latency_under_load_and_capacity(cli, recordings, profile, visit):  # noqa: F811
    options = (*profile, "--policy", "mask-2")
    load_options = ("--concurrency", "1/3", "--out", "run", "--json")
    summary = cli("predict", *recordings, *options, *load_options).json
    page = visit("run/report.html")
    p95 = [point["arms"][0]["first_token_p95_s"] for point in summary["sweep"]["points"]]
    expect(page.locator("#latency")).to_contain_text(
        f"{summary['arms'][0]['first_token_p95_s']:.3f}"
    )
    expect(page.locator("#loads tbody")).to_have_count(4)
    visit("run/report.html", view="charts")
    expect(page.locator(".legend li").first).to_be_visible()
    eager = page.evaluate(DRAWN, "concurrency.first_token_p95_s")["datasets"][0]
    assert [point["y"] for point in eager["data"]] == pytest.approx(p95)

    ask = ("--cache-gib", "0.003", "--first-token-p95", 1, "--max-agents", 2, "--json")
    found = cli("capacity", recordings[0], *options, *ask).json["capacities"][0]
    visit("runs/capacity/capacity.html")
    answer = re.compile(f"eager serves (at least )?{found['most_agents']} agent")
    expect(page.locator("#recommendation")).to_contain_text(answer)
    drawn = page.evaluate(DRAWN, "first_token_p95_s")["datasets"][0]["data"]
    assert [p["y"] for p in drawn] == pytest.approx(
        [p["first_token_p95_s"] for p in found["points"]]
    )


def test_a_large_run_degrades_with_a_note(tmp_path, visit, monkeypatch):
    run = write_made_up_run(tmp_path / "run", 4, ["eager", "mask-5"], with_text=True)
    whole = pack_attempts(RedactedRecord(read_record(run), [run]))
    assert whole["notes"] == []
    monkeypatch.setattr(
        "rig.report.page.viewer.BUDGET_BYTES", budget := sum(map(len, whole["packs"])) // 8
    )
    monkeypatch.setattr("rig.report.page.viewer.MOST_WITH_TEXT", 4)
    monkeypatch.setattr("rig.report.page.viewer.MOST_CALLS", 6 * 26)
    assert sum(map(len, pack_attempts(RedactedRecord(read_record(run), [run]))["packs"])) <= budget
    load(run).write_html(tmp_path / "page.html")
    page = visit(tmp_path / "page.html", view="calls", task="t2", arm="eager", call=2)
    notes = ["messages of 4 of the 8", "not the figures, of 2 of the 8", "the calls of 2 of the 8"]
    expect(page.locator("#calls > .warning")).to_contain_text(notes)
    expect(page.locator(".call")).to_contain_text("left out of this page")
    (call,) = (c for c in lines(run / Call.file) if (c["attempt_id"], c["call"]) == ("eager-2", 2))
    expect(page.locator(".call-figures dd").first).to_have_text(f"{call['prompt_tokens']:,}")


def test_the_page_loads_neither_matplotlib_nor_a_tokenizer():
    heavy = "{'matplotlib', 'tokenizers', 'transformers'}"
    code = f"import sys, rig.report.page.html; sys.exit(bool({heavy} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.exhaustive
def test_exported_figures_name_forty_three_arms(many):
    drawings = draw(load(many).summary, read_record(many), [many], ["svg"])
    texts = {drawing.name: drawing.files["svg"].decode() for drawing in drawings}
    assert all(name in texts["ranking"] and name in texts["differences"] for name in MANY)
    assert texts["calls"].count("mask:") == 42 and "attempts that reached" in texts["calls"]


def test_the_exported_differences_have_their_intervals(tmp_path):
    summary = load(write_made_up_run(tmp_path / "run", 24, ["eager", "mask-5"])).summary
    (contrast,), painter = summary["contrasts"], _Painter(summary)
    ((_, title, _, figure),) = painter._differences()
    ((interval,),) = (drawn.get_segments() for drawn in figure.axes[0].collections)
    assert interval[:, 0].tolist() == contrast[f"delta_{summary['recommendation']['by']}_ci"]
    assert title == "Each arm against eager"


@pytest.mark.lengthy
def test_figures_and_tables_export(cli, hostile):
    summary = cli("report", "run", "--export", "out", "--json").json
    for form, start in {"png": b"\x89PNG", "svg": b"<?xml", "pdf": b"%PDF"}.items():
        assert Path(f"out/break_even.{form}").read_bytes().startswith(start)
    with Path("out/arms.csv").open(encoding="utf-8-sig") as file:
        _, masked = csv.DictReader(file)
    assert (masked["name"], masked["source"], masked["wall_s"]) == (f"'{ARM}", "predicted", "")
    assert float(masked["uncached_tokens"]) == summary["arms"][1]["uncached_tokens"]
    header = Path("out/table.md").read_text().splitlines()[0]
    assert header == r"| predicted | eager | =1+1 \<b\>\$a\_\$\</b\> \| 字\&# |"


def test_a_link_shows_its_call_and_back_undoes_a_walk(hostile, visit):
    task = "<i>2.json"
    page = visit("run/report.html")
    page.set_viewport_size(PHONE)
    page.goto("about:blank")
    visit("run/report.html", view="calls", task=task, arm=ARM, run="ρ = 1", call=4)
    expect(page.locator(".call h3")).to_be_in_viewport()
    for number in (5, 6):
        page.locator(".call-list [aria-current]").press("ArrowDown")
        expect_call(page, task, ARM, number)
    page.go_back()
    expect_call(page, task, ARM, 4)


def test_choosing_a_policy_goes_to_its_first_break(cli, tiny, visit):
    write_recordings("logs", 1, words=400)
    cli("predict", "logs", "--model", tiny, "--policy", "mask:keep=2/5", "--out", "run")
    page = visit("run/report.html", view="calls", arm="eager")
    expect(page.locator(".call h3")).to_have_text("Call 1")
    for keep in (5, 2):
        page.select_option("#arm", f"mask:keep={keep}")
        expect(page.locator(".call h3")).to_have_text(f"Call {keep + 2}")
    page.get_by_role("link", name="Next break").click()
    expect(page.locator(".call h3")).to_have_text("Call 5")


def test_each_edit_has_a_diff(tmp_path, visit):
    long, filler = "x" * 300, " and" * 50
    calls = [
        (['a\n"b"\nc', "same", f"{long}1{long}"], 3000, 0),
        (["a\nB\nc", "same", f"{long}2{long}", filler], 4000, 0),
        (["a\nB\nc", "same", f"{long}2{long}", "short", "new"], 5000, 3968),
    ]
    page = visit(write_calls(tmp_path / "run", calls), view="calls", call=2)
    expect(page.locator(".diff .gone")).to_have_text(['- "b"', f"- …{long[:40]}1{long[:158]}…"])
    expect(page.locator(".break.changes")).to_contain_text(
        "3,001 tokens that had been sent did not hit"
    )
    expect(page.locator(".messages")).to_contain_text("[stand-in text of 50 tokens]")
    assert marks(page)[:2] == ["", "edit"]


def test_an_arm_keeps_its_colour_and_a_sweep_charts_what_is_ranked(cli, recordings, visit):
    arms = ("--policy", "mask-2", "--policy", "trim:head=9,tail=9", "--prices", "cached")
    found = cli("predict", *recordings, *arms, "--rho", "0/1", "--out", "run", "--json").json
    page = visit("run/report.html", view="charts")
    legend = page.locator("[id='concurrency.cost'] .legend li")
    expect(legend.filter(has_text="worth a trial")).to_contain_text(found["recommendation"]["arm"])

    def colours():
        drawn = page.evaluate(DRAWN, "concurrency.cost")["datasets"]
        return {each["series"]["name"]: each["borderColor"] for each in drawn}

    before = colours()
    page.locator("#picker summary").click()
    page.locator("#picker input[value=eager]").uncheck()
    expect(legend).to_have_count(2)
    assert colours().items() < before.items()


@pytest.mark.lengthy
def test_side_by_side_keeps_the_turns_together(cli, recordings, visit):
    policy = "subagent:over=99,length=20"
    cli("predict", *recordings, "--policy", policy, "--out", "run")
    last = recorded("0-0.json", policy)[-1]["call"]
    page = visit(
        "run/report.html", view="calls", task="0-0.json", arm="eager", beside=policy, call=11
    )
    headings = ["Call 11 under eager", f"Call {last} under {policy}"]
    expect(page.locator(".call h3")).to_have_text(headings)
    assert last > 11


@pytest.mark.lengthy
def test_headings_stay_on_a_phone_and_no_raw_key_shows(cli, recordings, visit):
    cli("predict", *recordings, "--policy", "forget:amount=10/20/30/40/50/60/70/80", "--out", "run")
    page = visit("run/report.html")
    page.set_viewport_size(PHONE)
    page.locator("#ranking tbody").last.scroll_into_view_if_needed()
    page.locator("#ranking .scroll").scroll_into_view_if_needed()
    assert page.locator("#ranking .scroll").evaluate("box => box.scrollTop") > 0
    expect(page.locator("#ranking thead th").first).to_be_in_viewport()
    text = page.locator("header, #answer, #details > dl").all_text_contents()
    assert not re.search(r"wall s|predicted predict|scope: both| 0 turns", " ".join(text))


def test_logs_are_listed_by_project_with_their_pauses_and_lost_hits(cli, visit):
    saved(Path("logs"), claude_log([{}, {}, {"pause_s": 600, "read": 0}, {}], cwd="/home/al/shop"))
    saved(Path("logs"), claude_log([{}] * 3, name="b", cwd="/srv/api"), "other.jsonl")
    assert cli("predict", "logs", "--policy", "mask-1", "--out", "run").status == 0
    page = visit("run/report.html")
    rows = page.locator("#conversations tbody tr")
    expect(rows).to_contain_text(["api2026-05-28", "shop2026-05-28"])
    rows.last.get_by_role("link").click()
    expect(page.locator(".call-list [aria-current]")).to_contain_text(
        "eviction11,000 lostafter 10 min"
    )
    expect(page.locator(".call-figures")).to_contain_text("Written12,000Pause before, s600")
    assert "/home/al" not in Path("run/report.html").read_text()


@pytest.mark.lengthy
def test_a_trial_has_its_own_table(tmp_path, visit):
    with upstream() as server, proxy(server.url, tmp_path / "run", *ARMS) as running:
        server.instead = with_a_cache(server)
        for number in range(44):
            talk(running.url, number, turns=2)
    load(tmp_path / "run").write_html(tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    expect(page.locator("#recommendation")).to_contain_text("a trial grades nothing")
    saving = running.summary["trial"]["arms"][1]["saving"]
    expect(page.locator("#trial tbody tr").last).to_contain_text(f"{-saving:+.1%} (")
    expect(page.locator("#conversations tbody tr")).to_have_count(44)
    expect(page.locator("#ranking")).to_have_count(0)
