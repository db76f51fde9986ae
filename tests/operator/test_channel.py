"""The agents' server, over TLS on loopback."""

import asyncio
import contextlib
import ssl

import pytest

from drawbar_api import names, wire
from drawbar_operator.channel import server, tls
from tests.tables import table

REAL_TIME = True
IDENTITY = tls.issue()
HELLO = wire.encode(wire.Hello("token of a"))
FIRST, SECOND = wire.Directive(hang_timeout=1), wire.Directive(hang_timeout=2)


class Channel:
    def __init__(self):
        self.news, self.refusals = [], []
        self.server = server.AgentServer(self._identify, self.news.append, self.refusals.append)
        self.port, self.writers = 0, []

    async def _identify(self, token):
        if token == "cannot be checked":
            raise OSError("the API server is away")
        return token.removeprefix("token of ") if token.startswith("token of ") else None

    async def dial(self, data, trusted=IDENTITY):
        context = ssl.create_default_context(cadata=trusted.certificate)
        reader, writer = await asyncio.open_connection(
            "127.0.0.1", self.port, ssl=context, server_hostname=names.OPERATOR_TLS_NAME
        )
        self.writers.append(writer)
        writer.write(data)
        return reader, writer

    async def agent(self, name="a", **report):
        expected = wire.Report(**report)
        ends = await self.dial(wire.encode(wire.Hello(f"token of {name}")) + wire.encode(expected))
        await until(lambda: name in self.server.links and self.server.links[name].report == expected)
        return ends


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.002)


async def directive(reader):
    return wire.decode(wire.Directive, await reader.readline())


async def hung_up(reader):
    """With nothing said."""
    with contextlib.suppress(ConnectionError):
        assert await reader.read() == b""
    return True


@contextlib.asynccontextmanager
async def serving():
    channel = Channel()
    listener = await asyncio.start_server(
        channel.server.serve, "127.0.0.1", 0, ssl=IDENTITY.server_context(), limit=wire.MAX_REPORT_BYTES
    )
    channel.port = listener.sockets[0].getsockname()[1]
    try:
        async with asyncio.timeout(60):
            yield channel
    finally:
        listener.close()
        channel.server.close()
        for writer in channel.writers:
            writer.transport.abort()


async def test_an_agent_gets_its_own_latest_directive_on_arrival_and_then_each_change_once():
    async with serving() as channel:
        for agent, told in [("a", SECOND), ("a", FIRST), ("b", SECOND)]:
            channel.server.direct(agent, told)
        reader, _ = await channel.agent()
        assert await directive(reader) == FIRST

        channel.server.direct("a", FIRST)
        channel.server.direct("a", SECOND)
        assert await directive(reader) == SECOND


async def test_the_directive_is_repeated_so_that_an_agent_can_tell_a_dead_link(monkeypatch):
    monkeypatch.setattr(wire, "KEEPALIVE_SECONDS", 0.01)

    async with serving() as channel:
        channel.server.direct("a", FIRST)
        reader, _ = await channel.agent()
        repeating = asyncio.create_task(channel.server.keep_alive())
        assert [await directive(reader) for _ in range(3)] == [FIRST] * 3
        repeating.cancel()


async def test_steps_wait_for_the_tick_but_a_failure_and_a_hang_up_wake_the_job():
    async with serving() as channel:
        running = {"attempt": 1, "state": "Running", "resumed": wire.Resumed(0)}
        _, writer = await channel.agent(**running, progress=wire.Progress(1))
        link = channel.server.links["a"]
        writer.write(b"".join(wire.encode(wire.Report(**running, progress=wire.Progress(n))) for n in (2, 3)))
        await until(lambda: link.report.progress.step == 3)
        assert channel.news == ["a"]

        writer.write(wire.encode(wire.Report(1, "Failed")))
        writer.close()
        await until(lambda: link.writer is None)
        assert (channel.news, link.report.state) == (["a"] * 3, "Failed")


async def test_an_agent_that_dials_again_replaces_its_old_connection():
    async with serving() as channel:
        old, _ = await channel.agent(attempt=1)
        new, _ = await channel.agent(attempt=2)
        assert await hung_up(old)

        channel.server.direct("a", FIRST)
        assert await directive(new) == FIRST

        channel.server.forget("a")
        assert await hung_up(new) and not channel.server.links


@table(
    "sent, refusals",
    {
        "no token": (wire.encode(wire.Hello("")), ["unauthenticated"]),
        "a token that is no pod's": (wire.encode(wire.Hello("stolen")), ["unauthenticated"]),
        "a token that cannot be checked now": (wire.encode(wire.Hello("cannot be checked")), []),
        "a report before its token": (wire.encode(wire.Report()), ["malformed"]),
        "another protocol": (b"GET / HTTP/1.1\r\n\r\n", ["malformed"]),
        "a newer version": (wire.encode(wire.Hello("token of a", wire.VERSION + 1)), ["version"]),
        "a line with no end": (b"x" * (wire.MAX_REPORT_BYTES + 1), ["oversized"]),
        "a malformed report": (HELLO + b'{"attempt": "one"}\n', ["malformed"]),
        "an oversized report": (
            HELLO + wire.encode(wire.Report(activity="x" * wire.MAX_REPORT_BYTES)),
            ["oversized"],
        ),
    },
)
async def test_it_tells_nothing_to_and_serves_others_after_a_caller_with(sent, refusals):
    async with serving() as channel:
        channel.server.direct("a", FIRST)
        other, _ = await channel.agent("b")

        reader, _ = await channel.dial(sent)

        assert await hung_up(reader)
        assert (channel.refusals, channel.server.links["a"].report) == (refusals, None)
        channel.server.direct("b", SECOND)
        assert await directive(other) == SECOND


async def test_a_caller_that_says_nothing_is_dropped(monkeypatch):
    monkeypatch.setattr(server, "HELLO_SECONDS", 0.01)

    async with serving() as channel:
        reader, _ = await channel.dial(b"")
        assert await hung_up(reader)


async def test_the_certificate_of_another_installation_is_not_trusted():
    async with serving() as channel:
        with pytest.raises(ssl.SSLCertVerificationError):
            await channel.dial(HELLO, trusted=tls.issue())
