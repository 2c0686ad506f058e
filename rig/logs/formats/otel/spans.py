"""OpenTelemetry's spans and log records, from OTLP's JSON, an SDK's exporter or Jaeger."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rig.logs.builder import time_of
from rig.wire.parts import Json

ENVELOPES = ("resourceSpans", "resourceLogs", "batches")
LISTS = (
    *ENVELOPES,
    "scopeSpans",
    "instrumentationLibrarySpans",
    "scopeLogs",
    "spans",
    "logRecords",
)
JAEGERS = {"traceID", "spanID"}
FAILED = (2, "2", "ERROR", "STATUS_CODE_ERROR")


@dataclass
class Event:
    name: str
    fields: Json
    """Its attributes, and a log record's body."""


@dataclass
class Span:
    """A log record is a span with one event, and the id of the span that it was written in."""

    id: tuple[str, str]
    parent: tuple[str, str]
    attributes: Json = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    start_s: float | None = None
    end_s: float | None = None
    failed: bool = False
    incomplete: bool = False
    """An SDK keeps 128 attributes and events by default, and drops the rest."""
    is_log_record: bool = False


def is_telemetry(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    if isinstance(inside := value.get("spans", value.get("data")), list):
        return any(map(is_telemetry, inside[:1]))
    if value.keys() >= JAEGERS:
        return True
    has_id = _either(value, "spanId", "traceId") or isinstance(value.get("context"), dict)
    return any(_either(value, key) for key in ENVELOPES) or bool(has_id and "attributes" in value)


def spans_in(value: Json) -> Iterator[Span]:
    if value.keys() >= JAEGERS:
        yield _from_jaeger(value)
    elif isinstance(value.get("data"), list):
        yield from (span for trace in value["data"] for span in spans_in(trace))
    elif inside := [items for key in LISTS if (items := _either(value, key)) is not None]:
        yield from (span for items in inside for item in items for span in spans_in(item))
    elif _either(value, "spanId", "traceId", "context", "attributes", "body"):
        yield _span(value)


def _span(raw: Json) -> Span:
    ids = raw.get("context") or raw
    trace, attributes = str(_either(ids, "traceId")), _attributes(raw.get("attributes"))
    parent = _either(raw, "parentSpanId", "parentId")
    parent = parent or (raw.get("parentSpanContext") or {}).get("spanId")
    span = Span((trace, _either(ids, "spanId", "id") or ""), (trace, parent or ""))
    name = _either(raw, "eventName") or attributes.get("event.name") or ""
    if "name" not in raw and (name or "body" in raw):
        body = _plain(raw.get("body"))
        span.events = [Event(name, attributes | (body if isinstance(body, dict) else {}))]
        span.start_s = _seconds(_either(raw, "timeUnixNano", "observedTimeUnixNano", "timestamp"))
        span.is_log_record = True
        return span
    span.attributes = attributes
    span.events = [
        Event(e["name"], _attributes(e.get("attributes"))) for e in raw.get("events") or ()
    ]
    span.start_s = _seconds(_either(raw, "startTimeUnixNano", "startTime", "timestamp"))
    span.end_s = _seconds(_either(raw, "endTimeUnixNano", "endTime"))
    status = raw.get("status")
    status = _either(status, "code", "statusCode") if isinstance(status, dict) else status
    span.failed = status in FAILED or "error.type" in attributes
    span.incomplete = bool(_either(raw, "droppedAttributesCount", "droppedEventsCount"))
    return span


def _from_jaeger(raw: Json) -> Span:
    trace, tags = raw["traceID"], _attributes(raw.get("tags"))
    parents = (
        each["spanID"] for each in raw.get("references") or () if each["refType"] == "CHILD_OF"
    )
    logs = (_attributes(log["fields"]) for log in raw.get("logs") or ())
    events = [Event(fields.pop("event", ""), fields) for fields in logs]
    span = Span((trace, raw["spanID"]), (trace, next(parents, "")), tags, events)
    span.start_s = _seconds(raw["startTime"])
    span.end_s = span.start_s and span.start_s + float(raw["duration"]) / 1e6
    span.failed = tags.get("error") in (True, "true") or "error.type" in tags
    span.incomplete = any(
        tags.get(f"otel.dropped_{kind}_count") for kind in ("attributes", "events")
    )
    return span


def _either(raw: Json, *names: str) -> Any:
    """The first of these fields that has a value, whether it is spelled spanId or span_id."""
    for name in names:
        snake = "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in name)
        if value := raw.get(name) or raw.get(snake):
            return value
    return None


def _attributes(raw: Any) -> Json:
    if isinstance(raw, list):
        return {pair["key"]: _plain(pair.get("value")) for pair in raw}
    return dict(raw or {})


def _plain(value: Any) -> Any:
    """OTLP wraps each value in an object that names its type."""
    if not isinstance(value, dict) or len(value) > 1:
        return value
    for kind, inner in value.items():
        match kind.replace("_", "").lower():
            case "arrayvalue":
                return [_plain(item) for item in inner.get("values") or ()]
            case "kvlistvalue":
                return _attributes(inner.get("values"))
            case "intvalue":
                return int(inner)
            case "stringvalue" | "boolvalue" | "doublevalue" | "bytesvalue":
                return inner
    return value or None


def _seconds(stamp: Any) -> float | None:
    if isinstance(stamp, list):  # JavaScript's seconds and nanoseconds
        return float(stamp[0] + stamp[1] / 1e9)
    with suppress(ValueError, TypeError):
        number = float(stamp)
        stamp = number / 1e9 if number > 1e17 else number / 1e6 if number > 1e14 else number
    return time_of(stamp)
