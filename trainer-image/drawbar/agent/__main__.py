"""`python -m drawbar.agent`: the first process of a worker's container."""

import asyncio
import contextlib
import os
import traceback
from typing import Any, NoReturn

from drawbar.agent import output, processes
from drawbar.agent.agent import Agent
from drawbar.signs import TERMINATION_LOG

CRASH_EXIT_CODE = 70  # EX_SOFTWARE


def _leave(code: int) -> NoReturn:
    processes.end_descendants(seconds=5)
    output.flush(timeout=2)
    os._exit(code)


def _crash(error: BaseException) -> NoReturn:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    cause = f"the agent failed with {type(error).__name__}: {error}"
    output.log(f"{cause}\n{''.join(traceback.format_exception(error)).rstrip()}")
    with contextlib.suppress(OSError):
        if TERMINATION_LOG.exists():
            TERMINATION_LOG.write_text(cause[:1000], errors="replace")
    _leave(CRASH_EXIT_CODE)


def _on_callback_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # asyncio would log it and go on, with the agent in a state that nobody planned for.
    if "handle" in context:
        _crash(context["exception"])


async def main() -> None:
    asyncio.get_running_loop().set_exception_handler(_on_callback_error)
    try:
        code = await Agent().run()
    except Exception as error:
        _crash(error)
    _leave(code)


if __name__ == "__main__":
    asyncio.run(main())
