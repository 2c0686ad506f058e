"""The report as one page, with everything inside it."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from rig.record.reader import Record
from rig.report.browser import pack_attempts
from rig.report.figures import draw
from rig.report.findings import about_sweep
from rig.report.sentences import about_the_run, costs, sentence
from rig.report.table import tables
from rig.stats.document import Summary

MOST_VERDICTS = 6


def page(summary: Summary, record: Record, folders: Sequence[Path]) -> str:
    jinja = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("assets")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    jinja.filters["base64"] = lambda data: base64.b64encode(data).decode()
    ranks = {arm["name"]: arm["rank"] or len(summary["arms"]) for arm in summary["arms"]}
    contrasts = summary["contrasts"]
    if len(contrasts) > MOST_VERDICTS:
        contrasts = sorted(contrasts, key=lambda contrast: ranks[contrast["name"]])
    verdicts = [(sentence(each, summary["source"]), costs(each)) for each in contrasts]
    return jinja.get_template("page.html").render(
        summary=summary,
        verdicts=verdicts[:MOST_VERDICTS],
        more_verdicts=verdicts[MOST_VERDICTS:],
        findings=list(about_sweep(summary)),
        about=list(about_the_run(summary)),
        tables=tables(summary),
        drawings=draw(summary, record, folders, ["svg"]),
        browser=pack_attempts(record, folders),
        manifest=json.dumps(record.manifest.model_dump(mode="json"), indent=2, ensure_ascii=False),
    )
