"""Tells the machine's faults, which a restart may cure, from those of a job's model or data."""


def is_the_machines(error: Exception) -> bool:
    """Libraries also raise OSError for a bad file, but then with no number."""
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and bool(error.errno))
