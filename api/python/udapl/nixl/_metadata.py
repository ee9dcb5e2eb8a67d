"""An agent's metadata: a line that names the format, a line of JSON, and the regions of `src/nixl/remote.rs`.

It holds the agent's secret, so whoever has it gets in, and nobody else.
"""

from __future__ import annotations

import contextlib
import ipaddress
import json
import os
from dataclasses import dataclass
from pathlib import Path

from .. import _native
from ._errors import nixlMismatchError

_NAME, _VERSION = b"udapl-nixl ", b"2"


def _network() -> str:
    """Names this host's boot and this network namespace, in which loopback reaches an agent. It is empty if unknown."""
    with contextlib.suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/net')}"
    return ""


def _with_port(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def has_only_ipv6() -> bool:
    addresses = _native.host_addresses()
    return bool(addresses) and all(":" in address for address in addresses)


def encode(name: str, identity: bytes, contact: tuple[bytes, int, bool] | None, regions: bytes) -> bytes:
    """`contact` is the secret, the port, and whether that takes IPv6."""
    fields: dict[str, object] = {"name": name, "id": identity.hex()}
    if contact is not None:
        secret, port, takes_ipv6 = contact
        addresses = [address for address in _native.host_addresses() if takes_ipv6 or ":" not in address]
        fields |= {"secret": secret.hex(), "port": port, "addresses": addresses, "network": _network()}
    return b"\n".join([_NAME + _VERSION, json.dumps(fields).encode(), regions])


@dataclass
class Metadata:
    name: str
    identity: bytes
    # What to call, and the secret.
    contact: tuple[str, bytes] | None
    regions: bytes


def _to_call(addresses: list[str], port: int, network: str) -> str:
    if network and network == _network():
        return f"127.0.0.1:{port}"
    # An address that both hosts have, such as that of Docker's bridge, would lead back here.
    own = _native.host_addresses()
    others = [address for address in addresses if str(ipaddress.ip_address(address)) not in own]
    return ",".join(_with_port(address, port) for address in others or ["127.0.0.1"])


def decode(metadata: bytes) -> Metadata:
    first, _, rest = bytes(memoryview(metadata)).partition(b"\n")
    if not first.startswith(_NAME):
        raise nixlMismatchError.because("that is not udapl's metadata; run both sides under udapl-nixl")
    if first != _NAME + _VERSION:
        raise nixlMismatchError.because("the metadata is from another version of udapl")
    text, _, regions = rest.partition(b"\n")
    try:
        fields = json.loads(text)
        name, identity, contact = fields["name"], bytes.fromhex(fields["id"]), None
        if not isinstance(name, str) or not name or len(identity) != 16:
            raise ValueError("it names no agent")
        if "secret" in fields:
            to_call = _to_call(fields["addresses"], int(fields["port"]), fields["network"])
            contact = to_call, bytes.fromhex(fields["secret"])
    except (ValueError, KeyError, TypeError) as error:
        raise nixlMismatchError.because(f"the metadata is cut short or damaged: {error}") from None
    return Metadata(name, identity, contact, regions)
