"""Joins the two halves of the fast design, so that each attempt reads as if it had run alone."""

from collections.abc import Iterable

from rig.record.schema import Attempt, Call

METERED = ("block", "start_s", "end_s", "energy_j", "net_energy_j", "counter_j", "sampled_j")
METERED_TOO = ("kv_occupancy_s", "preemptions", "reference_s", "missed_hits", "miss_pattern")


def join_halves(
    attempts: Iterable[Attempt], replays: Iterable[Attempt], calls: dict[str | None, list[Call]]
) -> None:
    """An attempt's hits, times and joules are those of its replay. Without one it has no times,
    and its hits are those that the model of the cache gives it alone."""
    replayed = {replay.key: replay for replay in replays if replay.valid}
    for attempt in (attempt for attempt in attempts if attempt.valid):
        answered = [call for call in calls.get(attempt.attempt_id, ()) if not call.error]
        for call, hit in zip(answered, attempt.cold_hits or (), strict=False):
            call.cached_tokens = hit
        for call in calls.get(attempt.attempt_id, ()):
            call.start_s = call.end_s = call.first_token_s = None
        attempt.hits_when_alone, attempt.together = None, 1
        if not (replay := replayed.get(attempt.key)):
            continue
        for call, timed in zip(answered, calls[replay.attempt_id], strict=False):
            call.cached_tokens = min(timed.cached_tokens or 0, call.prompt_tokens or 0)
            call.start_s, call.end_s = timed.start_s, timed.end_s
            call.first_token_s = timed.first_token_s
        for call in (call for call in calls[attempt.attempt_id] if call.error):
            call.start_s = call.end_s = replay.end_s
        for key in (*METERED, *METERED_TOO, "preload_s"):
            setattr(attempt, key, getattr(replay, key))
        attempt.flags, attempt.cold_hits = sorted({*attempt.flags, *replay.flags}), None
