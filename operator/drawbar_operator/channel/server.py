"""Holds each agent's latest report, and delivers its latest directive."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from drawbar_api import wire

log = logging.getLogger(__name__)

HELLO_SECONDS = 10
# Between two reports of one agent, so that a flood from one cannot starve the others.
_PAUSE_SECONDS = 0.002


@dataclass
class Link:
    report: wire.Report | None = None
    heard_at: float = 0
    directive: wire.Directive | None = None
    writer: asyncio.StreamWriter | None = None
    connected_at: float = 0


class _Refused(Exception):
    def __init__(self, reason: str, detail: object) -> None:
        super().__init__(f"{reason}: {detail}")
        self.reason = reason


def news_in(report: wire.Report | None) -> object:
    """The part of a report that cannot wait for the next tick."""
    if report is None:
        return None
    stepped = report.progress is not None and report.progress.step > (report.resumed or report.progress).step
    facts = (report.attempt, report.state, report.prepared, report.terminating, report.uses_run)
    return (*facts, report.resumed, report.barrier, stepped)


class AgentServer:
    """Pass `serve` to `asyncio.start_server`, with `limit=wire.MAX_REPORT_BYTES`, and run `keep_alive`.

    An agent never says who it is: `identify` finds that from its token, or returns None.
    """

    def __init__(
        self,
        identify: Callable[[str], Awaitable[str | None]],
        on_news: Callable[[str], None],
        on_refusal: Callable[[str], None] = lambda reason: None,
    ) -> None:
        self._identify, self._on_news, self._on_refusal = identify, on_news, on_refusal
        self.links: dict[str, Link] = {}
        self._writers: set[asyncio.StreamWriter] = set()

    def direct(self, agent: str, directive: wire.Directive) -> None:
        link = self.links.get(agent) or self.links.setdefault(agent, Link())
        if link.directive != directive:
            link.directive = directive
            self._send(link)

    def forget(self, agent: str) -> None:
        link = self.links.pop(agent, None)
        if link and link.writer:
            link.writer.close()

    def close(self) -> None:
        for writer in self._writers:
            writer.transport.abort()

    async def keep_alive(self) -> None:
        while True:
            await asyncio.sleep(wire.KEEPALIVE_SECONDS)
            for link in self.links.values():
                self._send(link)

    def _send(self, link: Link) -> None:
        if link.writer is None or link.directive is None or link.writer.is_closing():
            return
        if link.writer.transport.get_write_buffer_size() > wire.MAX_DIRECTIVE_BYTES:
            link.writer.transport.abort()  # it has stopped reading
        else:
            link.writer.write(wire.encode(link.directive))

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writers.add(writer)
        try:
            async with asyncio.timeout(HELLO_SECONDS):
                hello = await _read(reader, wire.Hello)
            if hello.version > wire.VERSION:
                raise _Refused("version", f"the agent speaks version {hello.version}; upgrade the operator")
            agent = await self._identify(hello.token)
            if agent is None:
                raise _Refused("unauthenticated", "the token is not that of a job's pod")
            await self._converse(agent, reader, writer)
        except _Refused as refusal:
            log.warning("Refused an agent at %s (%.200s)", writer.get_extra_info("peername"), refusal)
            self._on_refusal(refusal.reason)
        except (OSError, EOFError, asyncio.CancelledError):
            pass  # it dials again
        finally:
            self._writers.discard(writer)
            writer.transport.abort()

    async def _converse(self, agent: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = self.links.setdefault(agent, Link())
        report = await _read(reader, wire.Report)
        if link.writer:
            link.writer.transport.abort()
        link.writer, link.connected_at, known = writer, time.time(), None
        try:
            self._send(link)
            while link.writer is writer:
                link.report, link.heard_at = report, time.time()
                if (news := news_in(report)) != known:
                    known = news
                    self._on_news(agent)
                await asyncio.sleep(_PAUSE_SECONDS)
                report = await _read(reader, wire.Report)
        finally:
            if link.writer is writer:
                link.writer = None
                self._on_news(agent)


async def _read(reader: asyncio.StreamReader, kind: type[wire.T]) -> wire.T:
    try:
        return wire.decode(kind, await reader.readuntil())
    except asyncio.LimitOverrunError:
        raise _Refused("oversized", f"a message is over {wire.MAX_REPORT_BYTES} bytes") from None
    except wire.WireError as error:
        raise _Refused("malformed", error) from None
