"""Price tables, and what an attempt's calls cost under one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field

from rig.core.errors import BadInput, unknown
from rig.core.files import BUNDLED, read_mapping, validate
from rig.record.schema import Call
from rig.settings.study import Count, Section

Price = Annotated[float, Field(ge=0, allow_inf_nan=False)]
PARTS = ("uncached", "cache_read", "cache_write", "output")
UNKNOWN = float("nan")


class Rates(Section):
    uncached: Price
    cache_read: Price
    cache_write: Price | None = None
    """Where there is one, every token that is not read is written at it, unless a hosted cache's
    rules say that it is not stored."""
    output: Price


class LongContext(Rates):
    above: Count
    """A call whose prompt is longer pays these rates for all its tokens."""


class ModelRates(Rates):
    long_context: LongContext | None = None


class Prices(ModelRates):
    per_tokens: Count = 1_000_000
    currency: str | None = None
    models: dict[str, ModelRates] = Field({}, exclude_if=lambda models: not models)
    """The rates of further models, for a proxy's recording that has several."""

    def of(self, model: str | None, usual: str | None) -> ModelRates | None:
        """The table's own rates are those of the `usual` model, and say nothing of another."""
        return self.models.get(model or "") or (self if model in (None, usual) else None)

    @property
    def ratio(self) -> float:
        write = self.uncached if self.cache_write is None else self.cache_write
        return min(1, self.cache_read / write) if write else 1

    def bill(self, calls: Sequence[Call], usual: str | None = None) -> dict[str, float]:
        """`cost`, its parts, and `cache_saving`: how much more it would be if every hit missed."""
        bill = dict.fromkeys([*PARTS, "cache_saving"], 0.0)
        for call in calls:
            if (table := self.of(call.model, usual)) is None:
                bill = dict.fromkeys(bill, UNKNOWN)
                break
            prompt, cached, output = (
                UNKNOWN if count is None else count
                for count in (call.prompt_tokens, call.cached_tokens, call.output_tokens)
            )
            long = table.long_context
            rates = long if long and prompt > long.above else table
            write = rates.uncached if rates.cache_write is None else rates.cache_write
            written = prompt - cached if call.written_tokens is None else call.written_tokens
            bill["uncached" if rates.cache_write is None else "cache_write"] += write * written
            if call.written_tokens is not None:
                bill["uncached"] += rates.uncached * (prompt - cached - written)
            bill["cache_read"] += rates.cache_read * cached
            bill["output"] += rates.output * output
            bill["cache_saving"] += (write - rates.cache_read) * cached
        bill["input"] = bill["uncached"] + bill["cache_read"] + bill["cache_write"]
        total = {"cost": (bill["input"] + bill["output"]) / self.per_tokens}
        return total | {f"{part}_cost": value / self.per_tokens for part, value in bill.items()}


def load_prices(name: str | Path) -> Prices:
    bundled = {file.stem: file for file in (BUNDLED / "configs/prices").glob("*.yaml")}
    path = Path(name) if Path(name).is_file() else bundled.get(str(name))
    if path is None:
        raise BadInput(
            f"there is no file {name}, and it is an {unknown('price table', str(name), bundled)}"
        )
    return validate(Prices, read_mapping(path), str(path))
