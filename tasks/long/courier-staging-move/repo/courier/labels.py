"""The client of the label service."""

import json
from urllib.error import URLError
from urllib.request import urlopen

from courier.retry import with_retries


def post_json(url, body):
    try:
        with urlopen(url, json.dumps(body).encode(), timeout=10) as response:
            return json.load(response)
    except URLError as error:
        raise ConnectionError(str(error.reason)) from error


def fetch_label(settings, parcel, cents, post=post_json):
    body = {"code": parcel.code, "postcode": parcel.postcode, "cents": cents}
    answer = with_retries(
        lambda: post(settings.label_url, body), settings.attempts, settings.pause_s
    )
    return answer["label"]
