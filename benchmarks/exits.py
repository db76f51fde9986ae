"""How a benchmark's process ends."""

import signal
import sys
from collections.abc import Callable
from typing import NoReturn


def exit_with(main: Callable[[], int | None]) -> NoReturn:
    """SIGTERM, as from `timeout`, unwinds like Ctrl-C. Otherwise gigabytes of scratch files would stay."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
