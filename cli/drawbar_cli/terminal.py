"""Text from jobs, disks and manifests must be able neither to steer a terminal nor to end the command."""

import codecs
import io
import sys

_BRAILLE = range(0x2801, 0x2900)
# Each is as wide as what it stands for, so that columns stay in line.
_STAND_INS = str.maketrans("█░│…×\u2800", "#-|~x ") | dict.fromkeys(_BRAILLE, ord("*"))


def printable(text: str) -> str:
    """Control characters are spelled out, as in `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def allow_any_character() -> None:
    """Where standard output's encoding lacks a character, it gets a stand-in or is spelled out."""
    codecs.register_error(__name__, _in_ascii)
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.encoding.lower().startswith("utf"):
        sys.stdout.reconfigure(errors=__name__)


def _in_ascii(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    lacking = error.object[error.start : error.end]
    return lacking.translate(_STAND_INS).encode("ascii", "backslashreplace").decode(), error.end
