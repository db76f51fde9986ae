"""The line to the operator. It is redialled for ever, and nothing else waits for it."""

import asyncio
import contextlib
import random
import ssl
from collections.abc import Callable, Mapping
from pathlib import Path

from drawbar.agent import output, reports
from drawbar_api import names, wire

_DIAL_SECONDS = 3
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 2.0


class Channel:
    def __init__(
        self,
        environment: Mapping[str, str],
        report: Callable[[], wire.Report],
        on_directive: Callable[[wire.Directive], None],
    ) -> None:
        self._address = _required(environment, names.OPERATOR_ENV)
        self._token_file = Path(_required(environment, names.TOKEN_FILE_ENV))
        self._tls = None
        if not self._address.startswith("unix:"):
            if not self._address.rpartition(":")[2].isdecimal():
                raise ValueError(
                    f"{names.OPERATOR_ENV} must be host:port or unix:PATH, not {self._address!r}"
                )
            self._tls = ssl.create_default_context(cadata=_required(environment, names.OPERATOR_CA_ENV))
        self._report, self._on_directive = report, on_directive
        self._writer: asyncio.StreamWriter | None = None
        self._connected = asyncio.Event()
        self._sent_news: object = None
        self._backoff = _FIRST_BACKOFF
        self._complaint = ""
        self._said_goodbye = False

    def tell_news(self) -> None:
        if self._writer is not None and reports.news(report := self._report()) != self._sent_news:
            self._send(report)

    async def run(self) -> None:
        while True:
            try:
                await self._converse()
            except (OSError, EOFError, asyncio.LimitOverrunError, wire.WireError) as error:
                if self._said_goodbye:
                    return
                complaint = (
                    "the connection closed" if isinstance(error, EOFError) else str(error) or "timed out"
                )
                if complaint != self._complaint:
                    output.log(f"cannot reach the operator ({complaint}); carrying on, and redialling")
                self._complaint = complaint
            await asyncio.sleep(self._backoff * random.uniform(0.5, 1))
            self._backoff = min(self._backoff * 2, _LONGEST_BACKOFF)

    async def say_goodbye(self, patience: float) -> None:
        """Sends the last report. `patience` is for a line that is down."""
        with contextlib.suppress(OSError):
            if self._writer is None:
                await asyncio.wait_for(self._connected.wait(), patience)
            self._send(self._report())
            if (writer := self._writer) is not None:
                self._writer, self._said_goodbye = None, True
                writer.close()
                await asyncio.wait_for(writer.wait_closed(), 1)

    async def _converse(self) -> None:
        token = self._token_file.read_text().strip()  # the kubelet rotates it
        async with asyncio.timeout(_DIAL_SECONDS):
            reader, writer = await self._dial()
        writer.write(wire.encode(wire.Hello(token)))
        self._writer = writer
        self._connected.set()
        heartbeat = asyncio.create_task(self._beat())
        try:
            while True:
                async with asyncio.timeout(3 * wire.KEEPALIVE_SECONDS):
                    directive = wire.decode(wire.Directive, await reader.readuntil())
                if self._complaint:
                    output.log("the operator answers again")
                self._backoff, self._complaint = _FIRST_BACKOFF, ""
                self._on_directive(directive)
        finally:
            heartbeat.cancel()
            self._connected.clear()
            if self._writer is writer:
                self._writer = None
                writer.transport.abort()

    async def _dial(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        if self._tls is None:
            path = self._address.removeprefix("unix:")
            return await asyncio.open_unix_connection(path, limit=wire.MAX_DIRECTIVE_BYTES)
        host, _, port = self._address.rpartition(":")
        return await asyncio.open_connection(
            host.strip("[]"),
            int(port),
            ssl=self._tls,
            server_hostname=names.OPERATOR_TLS_NAME,
            limit=wire.MAX_DIRECTIVE_BYTES,
        )

    async def _beat(self) -> None:
        while True:
            self._send(self._report())
            await asyncio.sleep(wire.HEARTBEAT_SECONDS)

    def _send(self, report: wire.Report) -> None:
        if self._writer is not None and not self._writer.is_closing():
            self._sent_news = reports.news(report)
            self._writer.write(reports.encode(report))


def _required(environment: Mapping[str, str], name: str) -> str:
    if not environment.get(name):
        raise ValueError(f"{name} is not set: the agent is started by the operator or by `drawbar run`")
    return environment[name]
