"""Text from jobs, disks and manifests must not be able to steer a terminal."""


def printable(text: str) -> str:
    """Control characters are spelled out, as in `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
