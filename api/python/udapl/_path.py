"""What `Peer.paths` gives."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Path:
    """One way to a peer. Batches use all the paths of the best transport that is up."""

    name: str
    """Its kind, and the peer's address on it."""
    transport: str
    """One of 'shm', 'rdma' and 'tcp'."""
    up: bool
    nbytes: int
    """What this side's batches have moved on it."""
    retries: int
    """The requests that had to be repeated because it went down."""
    speed: float
    """Bytes per second while it was recently busy."""
    cause: str
    """Why it last went down, if it ever has."""
    peer_nbytes: int
    """What the peer's batches have moved on it. The peer reports that, 0.1 s later."""
    in_flight: int
    """The bytes that this side has on their way."""
    silence: float | None
    """The seconds since its last sign of life, if it has given one. An idle path gives none."""
