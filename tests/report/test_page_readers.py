"""What each kind of reader comes to the page for, in a real browser, on a desk and on a phone."""

import re
import zipfile
from pathlib import Path

import pytest
from billing import claude_log, saved
from helpers import conversation, write_recordings
from made_up_run import write_made_up_run
from playwright.sync_api import expect
from proxying import ARMS, proxy, talk, upstream, with_a_cache
from test_page import PHONE, chromium, recorded, visit, write_calls  # noqa: F401

from rig.record.load import read_record
from rig.report.api import load
from rig.report.exports.files import table_files

DESK = {"width": 1280, "height": 800}


@pytest.fixture(params=[DESK, PHONE], ids=["desk", "phone"])
def read(request, visit):  # noqa: F811
    """Opens a page at each width, and holds at the end that it did not scroll sideways."""
    pages = []

    def open_page(file, **address):
        page = visit(file, **address)
        page.set_viewport_size(request.param)
        pages.append(page)
        return page

    yield open_page
    assert pages[0].evaluate("document.documentElement.scrollWidth") <= request.param["width"]


def page_of(folder):
    load(folder).write_html(folder / "report.html")
    return folder / "report.html"


def test_a_study_links_the_tasks_lost_and_won(tmp_path, read):
    solved = {"eager": {0, 1, 2, 3}, "mask-5": {0, 3, 5}}
    folder = write_made_up_run(tmp_path, 6, list(solved), lambda arm, task: task in solved[arm])
    page = read(page_of(folder))
    expect(page.locator("#recommendation #quality-1")).to_contain_text("quality of mask-5")
    expect(page.locator("#outcomes .lost a")).to_have_text(["t1", "t2"])
    expect(page.locator("#outcomes .won a")).to_have_text(["t5"])
    page.get_by_role("link", name="t2", exact=True).first.click()
    expect(page.locator("#task")).to_have_value("t2")
    expect(page.locator(".side > h2")).to_have_text(["mask-5", "eager"])


def test_logs_give_the_bill_and_link_the_worst_loss(cli, read):
    pause = {"pause_s": 600, "read": 0}
    saved(Path("logs"), claude_log([{}, {}, pause, {}, {}, pause, {}]))
    bill = cli("explain", "logs", "--json").json["billed"]
    cli("predict", "logs", "--policy", "mask-1", "--out", "run")
    page = read("run/report.html")
    losses = page.locator("#losses")
    expect(losses).to_contain_text(f"cost ${bill['cost']:.2f} in all")
    expect(losses.locator("li")).to_have_count(1)
    expect(losses.locator("li strong")).to_have_text(f"${bill['lost_cost']:.3f}")
    expect(losses).to_contain_text("hour")  # The remedy is a cache that outlasts the pauses.
    losses.get_by_role("link").first.click()
    expect(page.locator(".call h3")).to_have_text("Call 6")
    expect(page.locator(".call-list [aria-current]")).to_contain_text("eviction")


@pytest.mark.parametrize("changing", ["nonce", "salt changed"])
def test_a_request_log_has_the_losses_of_explain_with_a_policy_too(cli, read, changing):
    """Something changes at every call, so each request seems a conversation of its own."""
    messages, _ = conversation([(f"cat {n}.py", 0, f"line {n}\n" * 400) for n in range(4)])
    requests = []
    for index, reply in enumerate(messages):
        if reply["role"] == "assistant":
            hour = index if changing == "nonce" else 0
            system = {"role": "system", "content": f"It is {hour} o'clock. " + "Be kind. " * 900}
            details = {"cached_tokens": 0}
            usage = {"prompt_tokens": 3000 + 700 * index, "completion_tokens": 9}
            usage["prompt_tokens_details"] = details
            response = {"model": "gpt-4o", "choices": [{"message": reply}], "usage": usage}
            request = {"model": "gpt-4o", "messages": [system, *messages[1:index]]}
            if changing == "salt changed":
                request["cache_salt"] = f"salt {index}"
            requests.append({"timestamp": 1.78e9 + index, "request": request, "response": response})
    saved(Path("logs"), requests)
    bill = cli("explain", "logs", "--json").json["billed"]
    assert bill["lost_tokens"] > 3 * 3000
    cli("predict", "logs", "--policy", "mask-1", "--out", "run")
    (cause,) = read("run/report.html").locator("#losses li").all_inner_texts()
    assert f"{changing} ({bill['lost_tokens']:,} tokens" in cause


def test_a_copy_without_text_gives_the_bill_and_blames_nobody(cli, read):
    saved(Path("logs"), claude_log([{}, {}, {"read": 0}, {}]))
    bill = cli("explain", "logs", "--json").json["billed"]
    cli("predict", "logs", "--policy", "mask-1", "--out", "run")
    cli("bundle", "run", "--no-text")
    cli("report", "run.zip", "--html", "bare.html")
    page = read("bare.html")
    expect(page.locator("#losses")).to_contain_text(f"cost ${bill['cost']:.3f} in all")
    expect(page.locator("#losses")).to_contain_text("cannot tell")
    expect(page.locator("#losses li")).to_have_count(0)
    assert b"shop" not in zipfile.ZipFile("run.zip").read("manifest.json")


def test_a_sweeps_table_leads_with_the_best_arm_at_its_own_load(cli, tiny, read):
    write_recordings("logs", 8, turns=12, words=200)
    sweep = ("--model", tiny, "--prices", "cached", "--concurrency", "1/2/8", "--blocks", 700)
    ran = cli("predict", "logs", "--policy", "mask-2", *sweep, "--out", "run", "--json")
    advice = ran.json["recommendation"]
    assert (advice["arm"], advice["arm_at_first_load"]) == ("eager", "mask-2")
    first = read("run/report.html").locator("#ranking tbody th").first
    expect(first).to_contain_text("mask-2 best at this load")


def test_a_sweep_gives_both_break_evens_and_says_which_decides(cli, recordings, read):
    sweep = ("--policy", "mask-2", "--prices", "cached", "--rho", "0/0.5/1")
    (contrast,) = cli("predict", *recordings, *sweep, "--out", "run", "--json").json["contrasts"]
    page = read("run/report.html")
    account = page.locator("#doubts li").filter(has_text="advice goes by cost")
    found = re.search(
        r"on cost only where ρ is under (0\.\d+), and on prefill .*? (0\.\d+)",
        account.inner_text(),
    )
    assert float(found[2]) == pytest.approx(contrast["rho_star"], abs=0.01)
    assert float(found[1]) > float(found[2])  # Cached tokens cost money, and no prefill.


def test_a_cheap_arm_that_loses_tasks_is_last_and_the_deciding_column_shows(tmp_path, read):
    arms = ("eager", "mask-5", "compact", "mini")
    folder = write_made_up_run(tmp_path, 24, arms, lambda arm, task: arm != "mini")
    page = read(page_of(folder))
    rows = page.locator("#ranking tbody")
    expect(rows.first).to_contain_text("eager")
    expect(rows.last.locator("th").first).to_contain_text("mini")
    deciding = rows.first.locator("td").nth(1).bounding_box()
    assert deciding["x"] + deciding["width"] <= page.viewport_size["width"]


def test_all_that_a_policy_dropped_can_be_read(tmp_path, read):
    dropped = [f"message {number} " + "long " * 200 + f"end {number}" for number in range(20)]
    calls = [(["task", *dropped, "last"], 9000, 0), (["task", "last", "new"], 3000, 0)]
    page = read(write_calls(tmp_path / "run", calls), view="calls", call=2)
    expect(page.locator(".old-text pre")).to_have_text(dropped)
    headings = page.locator(".break.changes p").all_inner_texts()
    assert len(set(headings)) == len(headings) >= len(dropped)
    page.locator(".old-text summary").last.click()
    expect(page.locator(".old-text pre").last).to_be_visible()


@pytest.mark.lengthy
def test_a_trial_says_if_it_is_settled_and_opens_on_a_call(tmp_path, read):
    prices = ("--prices", "cached")
    with upstream() as server, proxy(server.url, tmp_path / "run", *ARMS, *prices) as running:
        server.instead = with_a_cache(server)
        for number in range(44):
            talk(running.url, number, turns=2)
    page = read(page_of(tmp_path / "run"))
    expect(page.locator("#recommendation")).to_contain_text(re.compile("[Ss]ettled"))
    expect(page.locator("#recommendation")).to_contain_text("input-token equivalents")
    results = load(tmp_path / "run")
    assert sum(model["calls"] for model in results.summary["models"]) == len(results.calls)
    saving = results.summary["trial"]["arms"][1]["saving"]
    assert (
        f"| {-saving:+.1%} ("
        in table_files(results.summary, read_record(tmp_path / "run"))["trial.md"]
    )
    page.locator("nav a[href*=calls]").first.click()
    for number in range(4):  # Each conversation had one policy, and these have both among them.
        page.select_option("#task", index=number)
        expect(page.locator(".call-figures")).to_be_visible()
        expect(page.locator(".side .warning")).to_have_count(0)


@pytest.mark.lengthy
def test_a_comparison_names_both_arms_and_opens_a_policys_own_call(cli, recordings, read):
    policy = "subagent:over=99,length=20"
    cli("predict", *recordings, "--policy", policy, "--out", "run")
    own = next(call["call"] for call in recorded("0-0.json", policy) if call["kind"] == "policy")
    page = read("run/report.html", view="calls", task="0-0.json", arm="eager", beside=policy)
    page.locator(".side").last.locator(".call-list a").nth(own - 1).click()
    expect(page.locator(".call h3").first).to_contain_text("under eager")
    expect(page.locator(".call h3").last).to_have_text(
        re.compile(f"Call {own}\\b.* under {policy}")
    )
