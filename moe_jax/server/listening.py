"""Opens the server's socket."""

import ipaddress
import socket
from typing import Any, NamedTuple

from moe_jax.server.settings import CLIENT_TIMEOUT_SECONDS


class Address(NamedTuple):
    family: socket.AddressFamily
    location: tuple[Any, ...]

    @classmethod
    def of(cls, host: str, port: int) -> "Address":
        if not 0 <= port < 2**16:
            raise ValueError(f"the port must be from 0 to 65535, got {port}")
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except OSError as error:
            raise ValueError(f"cannot find the host {host!r}: {error.strerror}") from None
        family, *_, location = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return cls(family, location)

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.location[0])

    def listen(self) -> socket.socket:
        """Connections wait in the socket's queue until a server takes them."""
        try:
            listener = socket.create_server(self.location, family=self.family, backlog=2048)
        except OSError as error:
            cause = str(error.strerror).partition(" (while")[0]
            raise OSError(f"cannot listen at {url_of(self.location)}: {cause}") from None
        # Connections inherit both. Without the first, a token would wait for the last one's ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if option := getattr(socket, "TCP_USER_TIMEOUT", None):  # Linux drops a stalled reader.
            listener.setsockopt(socket.IPPROTO_TCP, option, 1000 * CLIENT_TIMEOUT_SECONDS)
        return listener


def is_loopback(host: str) -> bool:
    """Looks up no name, since another site can make its own name lead here."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def url_of(location: tuple[Any, ...]) -> str:
    host, port, *_ = location
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
