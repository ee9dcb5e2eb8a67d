"""The exceptions. `src/error.rs` picks among them by name."""


class Error(Exception):
    """Any failure of udapl's."""

    in_doubt: bool = False
    """Whether the peer has not confirmed a batch's end, so that writes or a notification may still reach it.

    This side's memory is never in doubt.
    """


class InvalidError(Error, ValueError):
    """An argument makes no sense or is past a limit, or the object is closed. Nothing has moved."""


class BusyError(Error, BufferError):
    """A batch or a peer is still using the memory, or too many notifications are waiting. The call can be repeated."""


class StaleError(Error, LookupError):
    """The peer has no such loan: it has been taken back, or is another peer's."""


class TimedOutError(Error, TimeoutError):
    """The time ran out."""


class AbortedError(Error):
    """This side cancelled the batch, or closed its peer or its memory."""


class PeerLostError(Error, ConnectionError):
    """The peer has closed, has exited or cannot be reached."""


class RefusedError(Error, ConnectionRefusedError):
    """Nothing listens at that address, or its backlog is full."""


class WrongSecretError(Error, PermissionError):
    """The two sides have different secrets, or have none and are not the same user on the same host."""


class OutOfMemoryError(Error, MemoryError):
    """The system would not give that much memory."""


class SystemCallError(Error, OSError):
    """The system or a device failed in another way, as when a port is in use or a host name is unknown."""
