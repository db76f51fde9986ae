"""Passes connections from an inherited listening socket to an address in this process's network.

A socket stays in the network namespace where it was made. That makes this the one way into the sandbox.
"""

import asyncio
import socket
import sys
from contextlib import closing, suppress


async def pump(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with closing(sink), suppress(OSError):
        while data := await source.read(1 << 16):
            sink.write(data)
            await sink.drain()


async def serve(listener: socket.socket, host: str, port: int) -> None:
    async def relay(client_reader: asyncio.StreamReader, client_writer: asyncio.StreamWriter) -> None:
        with closing(client_writer), suppress(OSError):
            reader, writer = await asyncio.open_connection(host, port)
            await asyncio.gather(pump(client_reader, writer), pump(reader, client_writer))

    server = await asyncio.start_server(relay, sock=listener)
    await server.serve_forever()


if __name__ == "__main__":
    descriptor, host, port = sys.argv[1:]
    asyncio.run(serve(socket.socket(fileno=int(descriptor)), host, int(port)))
