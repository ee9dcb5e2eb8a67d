"""The names that programs take from `nixl._bindings`."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from ._errors import nixlBackendError as nixlBackendError
from ._errors import nixlCancelledError as nixlCancelledError
from ._errors import nixlInvalidParamError as nixlInvalidParamError
from ._errors import nixlMismatchError as nixlMismatchError
from ._errors import nixlNotAllowedError as nixlNotAllowedError
from ._errors import nixlNoTelemetryError as nixlNoTelemetryError
from ._errors import nixlNotFoundError as nixlNotFoundError
from ._errors import nixlNotPostedError as nixlNotPostedError
from ._errors import nixlNotSupportedError as nixlNotSupportedError
from ._errors import nixlRemoteDisconnectError as nixlRemoteDisconnectError
from ._errors import nixlRepostActiveError as nixlRepostActiveError
from ._errors import nixlUnknownError as nixlUnknownError
from ._lists import nixl_mem_t as nixl_mem_t
from ._lists import nixlRegDList as nixlRegDList
from ._lists import nixlRemoteDList as nixlRemoteDList
from ._lists import nixlXferDList as nixlXferDList

DEFAULT_COMM_PORT = 8888
NIXL_INIT_AGENT = ""
HAVE_UCX_GPU_DEVICE_API = False


class nixl_thread_sync_t(IntEnum):
    """Any thread may use an agent, whichever of these it has."""

    NIXL_THREAD_SYNC_NONE = 0
    NIXL_THREAD_SYNC_STRICT = 1
    NIXL_THREAD_SYNC_RW = 2
    NIXL_THREAD_SYNC_DEFAULT = 0


class nixl_xfer_op_t(IntEnum):
    NIXL_READ = 0
    NIXL_WRITE = 1


class nixl_cost_t(IntEnum):
    NIXL_COST_ANALYTICAL_BACKEND = 0


class nixl_status_t(IntEnum):
    NIXL_IN_PROG = 1
    NIXL_SUCCESS = 0
    NIXL_ERR_NOT_POSTED = -1
    NIXL_ERR_INVALID_PARAM = -2
    NIXL_ERR_BACKEND = -3
    NIXL_ERR_NOT_FOUND = -4
    NIXL_ERR_MISMATCH = -5
    NIXL_ERR_NOT_ALLOWED = -6
    NIXL_ERR_REPOST_ACTIVE = -7
    NIXL_ERR_UNKNOWN = -8
    NIXL_ERR_NOT_SUPPORTED = -9


# Each member is also a name of the module.
for _enum in nixl_mem_t, nixl_thread_sync_t, nixl_xfer_op_t, nixl_cost_t, nixl_status_t:
    globals().update(_enum.__members__)


@dataclass
class nixlXferTelemetry:
    """A finished transfer. Times are in microseconds, and the start is on the monotonic clock."""

    startTime: int = 0
    postDuration: int = 0
    xferDuration: int = 0
    totalBytes: int = 0
    descCount: int = 0


class nixlAgent:
    """NIXL's binding of its C++ class, which is not offered."""

    def __init__(self, *_arguments: object, **_keywords: object) -> None:
        raise nixlNotSupportedError.because("udapl has nixl_agent and nixl_agent_config, and not the C++ classes")


nixlAgentConfig = nixlAgent
