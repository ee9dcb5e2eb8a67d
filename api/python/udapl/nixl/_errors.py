"""NIXL's exceptions. Each text is the name of a status, as in NIXL, and then the reason."""

from __future__ import annotations


class _StatusError(Exception):
    _status = "NIXL_ERR_UNKNOWN"

    @classmethod
    def because(cls, reason: str) -> _StatusError:
        return cls(f"{cls._status}: {reason}")


class nixlNotPostedError(_StatusError):
    """The transfer has not been posted."""

    _status = "NIXL_ERR_NOT_POSTED"


class nixlInvalidParamError(_StatusError):
    """An argument makes no sense, or is past a limit."""

    _status = "NIXL_ERR_INVALID_PARAM"


class nixlBackendError(_StatusError):
    """The system or a path failed, or the owner has deregistered the memory."""

    _status = "NIXL_ERR_BACKEND"


class nixlNotFoundError(_StatusError):
    """The agent is not loaded, or the memory is not registered."""

    _status = "NIXL_ERR_NOT_FOUND"


class nixlMismatchError(_StatusError):
    """The metadata is damaged, or is not udapl's."""

    _status = "NIXL_ERR_MISMATCH"


class nixlNotAllowedError(_StatusError):
    """Another agent has that name, or the sides do not admit each other."""

    _status = "NIXL_ERR_NOT_ALLOWED"


class nixlRepostActiveError(_StatusError):
    """The transfer is still running, or some of its writes may still land."""

    _status = "NIXL_ERR_REPOST_ACTIVE"


class nixlUnknownError(_StatusError):
    """NIXL's catch-all, which udapl never raises."""


class nixlNotSupportedError(_StatusError):
    """udapl does not offer that."""

    _status = "NIXL_ERR_NOT_SUPPORTED"


class nixlRemoteDisconnectError(_StatusError):
    """The peer has exited or cannot be reached. Its metadata has been removed."""

    _status = "NIXL_ERR_REMOTE_DISCONNECT"


class nixlCancelledError(_StatusError):
    """This side aborted the transfer."""

    _status = "NIXL_ERR_CANCELED"


class nixlNoTelemetryError(_StatusError):
    """The agent keeps no telemetry."""

    _status = "NIXL_ERR_NO_TELEMETRY"


# In the order of their statuses, from -1 down.
_CLASSES = (
    nixlNotPostedError,
    nixlInvalidParamError,
    nixlBackendError,
    nixlNotFoundError,
    nixlMismatchError,
    nixlNotAllowedError,
    nixlRepostActiveError,
    nixlUnknownError,
    nixlNotSupportedError,
    nixlRemoteDisconnectError,
    nixlCancelledError,
    nixlNoTelemetryError,
)


def of_status(status: int, reason: str) -> Exception:
    """For `src/nixl/error.rs`."""
    return _CLASSES[-1 - status].because(reason)
