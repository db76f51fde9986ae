"""A small world for the real lifecycle and placement, with every delay and fault drawn from a seed."""


def changed(record, **changes):
    """`dataclasses.replace` for a record with no slots. That one took a sixth of the simulation's time."""
    new = object.__new__(type(record))
    vars(new).update(vars(record), **changes)
    assert len(vars(new)) == len(vars(record)), f"no such field among {list(changes)}"
    return new
