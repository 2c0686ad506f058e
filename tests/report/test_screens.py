"""What the commands print by default."""

import re

from billing import claude_log, saved
from made_up_run import write_made_up_run

from rig.cli.arguments import COMMANDS
from rig.report.terminal.checks import verification_text


def test_each_short_heading_has_a_line_of_the_legend(cli, tmp_path):
    run = write_made_up_run(tmp_path / "run", 30, ("eager", "mask-5"), lambda *_: True)
    lines = cli("report", run).out.splitlines()
    heading_line = next(line for line in lines if line.startswith("Policy"))
    headings = set(re.split(r"\s{2,}", heading_line))
    explained = {match[1] for line in lines if (match := re.match(r"  (\w[\w ]*): ", line))}
    assert headings - explained == {"Policy", "Wall time"}
    assert explained <= headings
    assert len(lines) <= 25


def test_a_small_loss_gets_a_verdict_and_its_calls_only_on_request(cli, tmp_path):
    usual = {"model": "deepseek-chat"}
    calls = [usual] * 60
    calls[2] = usual | {"read": 8000}
    log = saved(tmp_path / "logs", claude_log(calls), "a.jsonl")
    short = cli("explain", log).text
    assert "too little to act on" in short
    assert "call 3" not in short
    assert "call 3" in cli("explain", log, "--top", 10).text

    calls[40] = calls[50] = usual | {"read": 0}
    large = cli("explain", saved(tmp_path / "more", claude_log(calls), "a.jsonl")).text
    assert "too little to act on" not in large
    assert "call 51" in large


def test_only_checks_that_were_skipped_alike_share_a_line():
    statuses = {"a": "pass", "b": "pass", "c": "left out", "d": "left out"}
    checks = [{"check": name, "status": each, "detail": "x"} for name, each in statuses.items()]
    lines = verification_text({"checks": checks}).splitlines()
    assert lines == ["pass     a: x", "pass     b: x", "skipped  c, d: x"]


def test_the_help_lists_commands_that_exist(cli):
    listed = re.findall(r"^  ([a-z]+)  ", cli("--help").out, re.MULTILINE)
    assert len(listed) == sum(map(len, COMMANDS.values()))
    for name in listed:
        assert cli(name, "--help").out.startswith(f"usage: rig {name} ")


def test_an_arm_that_resolves_clearly_more_is_advised_at_no_clear_saving(cli, tmp_path):
    def resolves(arm, task):
        return arm == "mask-5" or task % 2 == 0

    run = write_made_up_run(tmp_path / "run", 100, ("eager", "mask-5"), resolves)
    advice = cli("report", run, "--json").json["recommendation"]
    assert advice["saving_ci"][0] < 0 < advice["saving"]
    assert (advice["advice"], advice["arm"]) == ("use", "mask-5")


def test_a_break_even_near_zero_is_not_rounded_to_it(cli):
    assert (
        "over 99.89% of"
        in cli("breakeven", "--baseline", "100000,90000", "--policy", "99900,100").text
    )
