"""What makes ranks meet at once: a port kept free, the right interface, and no back-off."""

import contextlib
import fcntl
import functools
import socket
import struct
import sys
import time
from datetime import timedelta
from typing import Any

_SIOCGIFADDR = 0x8915


class ReservedPort:
    """Bound but not listening, so that the kernel gives the number to no other socket."""

    def __init__(self) -> None:
        self._socket = socket.socket()
        self._socket.bind(("", 0))
        self.number: int = self._socket.getsockname()[1]

    def release(self) -> int:
        self._socket.close()
        return self.number

    def successor(self, taken: int) -> "ReservedPort":
        """Frees this number for the attempt that is starting, and reserves one that is not `taken`."""
        port = ReservedPort()
        self.release()
        return port.successor(taken) if port.number == taken else port


def interface_towards(address: str) -> str | None:
    """Left alone, gloo uses the address of the host's name, which peers may be unable to reach."""
    with contextlib.suppress(OSError, TypeError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        socket.inet_aton(address)
        probe.connect((address, 9))  # chooses a route, and sends nothing
        ours = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                if fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24] == ours:
                    return name
    return None


def skip_connect_backoff() -> None:
    """A rank that dials the store before rank 0 listens would sleep for about half a second."""
    module: Any = sys.modules.get("torch.distributed.rendezvous")
    create_store = getattr(module, "_create_c10d_store", None)
    if create_store is None:
        return

    @functools.wraps(create_store)
    def create_when_listening(hostname: str, port: int, rank: int, *args: Any, **kwargs: Any) -> Any:
        if rank != 0:
            limits = [value.total_seconds() for value in args if isinstance(value, timedelta)]
            _await_listener(hostname, port, min([10, *limits]))
        return create_store(hostname, port, rank, *args, **kwargs)

    module._create_c10d_store = create_when_listening


def _await_listener(host: str, port: int, seconds: float) -> None:
    began = time.monotonic()
    while (waited := time.monotonic() - began) < seconds:
        try:
            socket.create_connection((host, port), timeout=1).close()
        except ConnectionRefusedError:
            time.sleep(0.003 + waited / 30)
            continue
        except OSError:
            pass  # torch explains it better
        return
