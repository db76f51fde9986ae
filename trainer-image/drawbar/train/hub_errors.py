"""Tells a hub that refuses from one that is busy, and waits for the second."""

import logging
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from huggingface_hub.errors import HfHubHTTPError

from drawbar import activity

log = logging.getLogger(__name__)

T = TypeVar("T")

_PATIENCE = 360  # seconds of waiting. The hub counts requests in windows of five minutes
_LONGEST_PAUSE = 60
_BUSY = (408, 429, 500, 502, 503, 504)
# By name, as the hub's client has changed its HTTP library. A hub that cannot be reached is not waited for.
_BROKEN_OFF = ("ReadTimeout", "ReadError", "RemoteProtocolError")


def refusal(error: BaseException) -> str | None:
    """The hub's own words. A refusal with none may be a link to its storage that has expired."""
    for cause in _causes(error):
        if isinstance(cause, HfHubHTTPError) and cause.response.status_code in (401, 403):
            words: str | None = cause.response.headers.get("X-Error-Message")
            return words
    return None


def patiently(request: Callable[[], T]) -> T:
    """Restarts follow each other within seconds, so a short outage would use them all up."""
    waited = 0
    while True:
        try:
            return request()
        except Exception as error:
            if (busy := _why_busy(error)) is None or waited >= _PATIENCE:
                raise
            why, asked = busy
        pause = min(max(asked, min(waited + 1, _LONGEST_PAUSE)), _PATIENCE - waited)
        log.warning("the hub %s. Trying again in %d s", why, pause)
        with activity(f"waiting for the hub, which {why}"):
            time.sleep(pause)
        waited += pause


def _why_busy(error: BaseException) -> tuple[str, int] | None:
    """With the seconds that it asks to be left alone for."""
    for cause in _causes(error):
        if isinstance(cause, HfHubHTTPError) and cause.response.status_code in _BUSY:
            asked = cause.response.headers.get("Retry-After", "")
            return f"answered {cause.response.status_code}", int(asked) if asked.isdecimal() else 0
        if type(cause).__name__ in _BROKEN_OFF:
            return "did not finish its answer", 0
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
