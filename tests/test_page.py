"""The report's page, in a real browser, and its exports."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from fakes import FakeCard, install_cards
from helpers import conversation
from playwright.sync_api import expect, sync_playwright

from rig.record.reader import read_record
from rig.report.browser import pack_attempts

HOSTILE = "</script></pre><script>window.ran = 1</script><img src=a onerror=window.ran=1>"
ARM = "=1+1 <b>$a_$</b> | 字"


@pytest.fixture
def visit():
    """Opens a file, and holds at the end that no error was logged and nothing else was fetched."""
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("there is no Chromium on the PATH")
    trouble = []
    with sync_playwright() as playwright:
        page = (
            playwright.chromium.launch(executable_path=program).new_context(offline=True).new_page()
        )
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.on(
            "request",
            lambda r: (
                r.is_navigation_request() or r.url.startswith("data:") or trouble.append(r.url)
            ),
        )
        yield lambda file: page.goto(Path(file).absolute().as_uri()) and page
    assert trouble == []


@pytest.fixture
def hostile(cli, tiny):
    Path("logs").mkdir()
    for number in range(3):
        messages, _ = conversation([("cat a.html", 0, HOSTILE * (number + 2))] * 5)
        Path(f"logs/<i>{number}.json").write_text(json.dumps(messages))
    arms = json.dumps(["eager", {"name": ARM, "policy": "mask-1"}])
    assert (
        cli(
            "predict",
            "logs",
            "--model",
            tiny,
            "--set",
            f"arms={arms}",
            "--rho",
            "0/0.5",
            "--out",
            "run",
        ).status
        == 0
    )


def test_text_stays_text_and_the_break_can_be_found(hostile, visit):
    page = visit("run/report.html")
    expect(page.locator(".verdict").first).to_contain_text(f"{ARM} sends")
    expect(page.locator("#task option").first).to_have_text("<i>0.json")
    page.select_option("#attempt", label=f"{ARM}, ρ 1, 1 at once: Completed")
    expect(page.locator(".break")).to_contain_text("The prefix broke in message 3.")
    expect(page.locator(".break")).to_contain_text("Old environment output")
    expect(page.locator("#prompt")).to_contain_text(HOSTILE)
    page.locator("#call-list button").first.click()
    expect(page.locator(".break")).to_have_count(0)
    assert page.evaluate("window.ran") is None
    assert page.locator("b, i").count() == 0
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 2


def test_power_is_drawn_only_where_it_was_measured(cli, study, on_fake, visit, monkeypatch):
    cli("run", study, "--out", "plain")
    page = visit("plain/report.html")
    expect(page.locator("body")).to_contain_text("Energy was not measured")
    assert [figure.get_attribute("id") for figure in page.locator("figure").all()] == [
        "break_even",
        "calls",
        "trade_off",
    ]
    install_cards(monkeypatch, FakeCard("GPU-a", 100))
    on_fake("--set", "meters.gpus=[GPU-a]", "--max-calls", 3)
    shutil.rmtree("run/trajectories")
    assert cli("report", "run", "--html", "again.html").status == 0
    page = visit("again.html")
    expect(page.locator("#power img")).to_be_visible()
    expect(page.locator("#prompt")).to_contain_text("not in the record")


def test_figures_and_tables_export(cli, hostile):
    summary = cli("report", "run", "--export", "out", "--json").json
    for form, start in {"png": b"\x89PNG", "svg": b"<?xml", "pdf": b"%PDF"}.items():
        assert Path(f"out/break_even.{form}").read_bytes().startswith(start)
    with Path("out/arms.csv").open(encoding="utf-8-sig") as file:
        _, masked = csv.DictReader(file)
    assert (masked["name"], masked["source"], masked["wall_s"]) == (f"'{ARM}", "predicted", "")
    assert float(masked["uncached_tokens"]) == summary["arms"][1]["uncached_tokens"]
    header = Path("out/table.md").read_text().splitlines()[0]
    assert header == r"| predicted | eager | =1+1 \<b\>\$a\_\$\</b\> \| 字 |"


def test_the_attempts_text_is_cut_to_the_pages_budget(cli, recordings, monkeypatch):
    cli("predict", *recordings, "--out", "run")

    def size():
        packs = pack_attempts(read_record(Path("run")), [Path("run")])["packs"]
        assert all(packs)
        return sum(map(len, packs))

    monkeypatch.setattr("rig.report.browser.BUDGET_BYTES", budget := size() - 300)
    assert size() <= budget
