"""The cards that the rig knows, and those that a user describes."""

import re
from functools import cache
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from rig.core.errors import BadInput, unknown
from rig.core.files import BUNDLED, read_mapping, validate
from rig.settings.study import Section

Amount = Annotated[float, Field(gt=0, le=1e6, strict=True)]


class Sheet(Section):
    name: str = ""
    """As the driver calls it."""
    memory_gib: Annotated[Amount, Field(le=1024)]  # these two limits catch MiB and TB/s
    memory_gb_s: Annotated[Amount, Field(ge=20)]
    tflops: Amount
    """With 16-bit numbers, added up in 32 bits, and without sparsity."""
    fp8_tflops: Amount | None = None
    sustained: Annotated[float, Field(gt=0, le=1)] = 0.62
    """The share of that which it keeps up. A card's power limit holds most of them back."""
    limit_w: Amount
    idle_w: Amount
    link_gb_s: Amount = 32
    """To another card, in one direction."""
    shared_memory: bool = False
    """Whether the host uses the same memory."""

    @model_validator(mode="after")
    def _idles_below_its_limit(self) -> Self:
        if self.idle_w >= self.limit_w:
            raise ValueError("idle_w must be below limit_w.")
        return self


@cache
def bundled_sheets() -> dict[str, Sheet]:
    listed = read_mapping(BUNDLED / "configs/hardware/cards.yaml")
    return {name: Sheet(**each) for name, each in listed.items()}


def load_sheet(name: str) -> Sheet:
    if (file := Path(name)).is_file():
        sheet = validate(Sheet, read_mapping(file), name)
        return sheet.model_copy(update={"name": sheet.name or file.stem})
    if name.lower() not in bundled_sheets():
        raise BadInput(
            f"there is no file {name}, and it is an {unknown('card', name, bundled_sheets())}"
        )
    return bundled_sheets()[name.lower()]


def card_named(by_driver: str) -> str | None:
    """The bundled card that the driver means. A smaller build of the same chip is another card."""
    if re.search(r"PCIe|NVL|40GB|Laptop|Max-Q| Ti\b| D\b", by_driver, re.IGNORECASE):
        return None
    found = (
        key for key, each in bundled_sheets().items() if re.search(rf"\b{each.name}\b", by_driver)
    )
    return next(found, None)
