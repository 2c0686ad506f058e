"""What a parcel costs to send, in cents."""

BASE_CENTS = {"near": 390, "far": 590, "island": 990}
CENTS_PER_KG = {"near": 45, "far": 80, "island": 160}
HEAVIEST_GRAMS = 31_500


def billed_kg(grams):
    """Carriers bill every kilogram that is begun."""
    if not 0 < grams <= HEAVIEST_GRAMS:
        raise ValueError(f"no carrier takes a parcel of {grams} g")
    return max(1, round(grams / 1000))


def price_cents(parcel):
    return BASE_CENTS[parcel.zone] + CENTS_PER_KG[parcel.zone] * billed_kg(parcel.grams)
