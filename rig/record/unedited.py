"""What a proxy's calls would have counted, had its policy not edited them."""

from rig.core.messages import Usage

AS_IF_UNEDITED = "calls that the proxy had edited, whose counts without the edits are estimated"
DENSEST = 1.5  # real tokens for a rough one. The rest of a prompt is tools and framing


class Unedited:
    """Follows one conversation. A call with a new edit would have hit the whole prompt before it,
    unless the cache had expired. Any other call keeps its luck."""

    def __init__(self) -> None:
        self.received = self._first = self._prompt = self._cut = self._removed = 0
        self._at_s = 0.0

    def of(
        self, usage: Usage, received: int, sent: int, at_s: float | None, life_s: float
    ) -> Usage:
        """`received` and `sent` are the rough tokens of the agent's request and of the edited one.
        `at_s` is when it was sent, and `life_s` the cache's lifetime."""
        expired, self._at_s = (at_s or 0) - self._at_s > life_s, at_s or 0
        self.received = received
        prompt, cached, cut = usage.prompt_tokens, usage.cached_tokens or 0, received - sent
        self._removed += round((cut - self._cut) * min(prompt / (sent or 1), DENSEST))
        whole, edited = max(1, prompt + self._removed), cut or self._cut
        if cut != self._cut and self._prompt:
            outlived = cached > self._first  # it hit more than others would keep alive
            cached = max(cached, self._prompt) if outlived or not expired else cached
        elif 2 * cached > prompt:
            cached += self._removed
        self._first, self._prompt, self._cut = self._first or prompt, whole, cut
        if not edited:
            return usage
        cached = max(0, min(cached, whole))
        written = usage.written_tokens and whole - cached
        long = usage.long_written_tokens and written
        hit = None if usage.cached_tokens is None else cached
        return Usage(whole, hit, usage.output_tokens, written, long)
