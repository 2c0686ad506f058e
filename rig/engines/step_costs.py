"""The work in one of the scheduler's steps, and what that costs by a profile."""

from operator import mul

from rig.cache.scheduler import Step
from rig.record.profile import BENDS, STEP_TERMS, Steps

# Without a profile the steps still need a length, to fit the agents' pauses between them.
NOMINAL = {"tokens_up_to_1": 0.02, "tokens": 1e-4}


def step_terms(step: Step, cached: int = 0) -> list[float]:
    """Its `STEP_TERMS`. Every request has `cached` more tokens than the step knows of."""
    requests = tokens = len(step.decoding)
    decode_context = sum([request.computed for request in step.decoding]) + cached * tokens
    attention = 0.0
    for request, chunk in step.chunks:
        requests, tokens = requests + 1, tokens + chunk
        attention += chunk * (cached + request.computed - chunk / 2)
    bent = [tokens if tokens < bend else bend for bend in BENDS]
    admitted_context = sum([cached + request.known for request in step.admitted])
    sizes = [tokens, max(0, tokens - 128), requests, decode_context, attention]
    return [*bent, *sizes, len(step.admitted), admitted_context, 0]


class StepCosts:
    def __init__(self, steps: Steps | None) -> None:
        seconds, joules = (steps.seconds, steps.net_joules) if steps else (NOMINAL, None)
        self._seconds = [seconds.get(term, 0) for term in STEP_TERMS]
        self._joules = [joules.get(term, 0) for term in STEP_TERMS] if joules else []
        self.call_s, self.call_j = seconds.get("call", 0), (joules or {}).get("call", 0)
        """On a request's way to the scheduler, where it holds up no other."""

    def of(self, step: Step) -> tuple[float, float]:
        """Its seconds, and its joules above idle."""
        terms = step_terms(step)
        return sum(map(mul, terms, self._seconds)), sum(map(mul, terms, self._joules))
