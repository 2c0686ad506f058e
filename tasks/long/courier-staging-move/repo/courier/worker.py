"""Works through the queue."""

from courier.labels import fetch_label
from courier.parcel import parse_parcel
from courier.rates import price_cents
from courier.retry import GaveUp


def drain(lines, settings, fetch=fetch_label):
    """Give the labels by parcel code, and the codes of the parcels that were set aside."""
    labels, set_aside = {}, []
    for line in filter(str.strip, lines):
        parcel = parse_parcel(line)
        try:
            labels[parcel.code] = fetch(settings, parcel, price_cents(parcel))
        except GaveUp:
            set_aside.append(parcel.code)
    return labels, set_aside
