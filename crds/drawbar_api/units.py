"""Durations, quantities and timestamps, as Kubernetes writes them.

The kubernetes package has parsers too, but trainer images do not hold it.
"""

import functools
import re
from datetime import UTC, datetime
from decimal import Decimal

DURATION_PATTERN = r"^([0-9]{1,9}(\.[0-9]+)?(ms|s|m|h))+$"
QUANTITY_PATTERN = r"^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?$"

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_FACTORS = {f"{prefix}i": Decimal(1024) ** power for power, prefix in enumerate("KMGTPE", 1)} | {
    prefix: Decimal(1000) ** power for power, prefix in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)
}


@functools.lru_cache(maxsize=256)
def parse_duration(text: str) -> float:
    """Seconds in a duration such as `1h30m`."""
    if not re.fullmatch(DURATION_PATTERN, text):
        raise ValueError(f"{text!r} is not a duration such as 90s, 15m or 1h30m")
    return sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(r"([0-9.]+)(ms|s|m|h)", text))


def format_duration(seconds: float) -> str:
    """The duration in whole seconds, such as `1h30m`."""
    minutes, rest = divmod(round(seconds), 60)
    parts = zip((*divmod(minutes, 60), rest), "hms", strict=True)
    return "".join(f"{amount}{unit}" for amount, unit in parts if amount) or "0s"


def parse_quantity(quantity: str | float) -> Decimal:
    """The number that a quantity such as `500m` or `40Gi` stands for."""
    match = re.fullmatch(QUANTITY_PATTERN, str(quantity))
    if match is None:
        raise ValueError(f"{quantity!r} is not a quantity such as 2, 500m or 40Gi")
    number, suffix = match[1], match[2] or ""
    return Decimal(number) * _FACTORS[suffix] if suffix in _FACTORS else Decimal(number + suffix)


def parse_time(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def format_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
