import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace


@contextmanager
def counted():
    """Of this thread and those started meanwhile. A count, unlike a time, is the same on a busy machine."""
    calls = SimpleNamespace(count=0)

    def note(frame, event, argument):
        calls.count += event in ("call", "c_call")

    threading.setprofile(note)
    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
