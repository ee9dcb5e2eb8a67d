"""What `Peer.paths` gives."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Path:
    """One way to a peer. Batches use all the paths of the best transport that is up."""

    name: str
    """Its provider, and the peer's address on it."""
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
