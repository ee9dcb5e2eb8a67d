"""Moves scattered pages between the memory of two processes, over shared memory, RDMA or TCP, with a safe abort.

An `Agent` registers `Memory` and connects to `Peer`s. One side lends its memory and passes on the `Descriptor`. The
other runs `Batch`es against that. Each call that waits has an asyncio form, whose name ends in `_async`.

The data is not encrypted.
"""

from . import _loops as _loops
from ._agent import Agent
from ._batch import Batch
from ._errors import (
    AbortedError,
    BusyError,
    Error,
    InvalidError,
    OutOfMemoryError,
    PeerLostError,
    RefusedError,
    StaleError,
    SystemCallError,
    TimedOutError,
    WrongSecretError,
)
from ._native import VERSION as _VERSION
from ._native import Allocation, Descriptor, Listener, Loan, Memory, Peer, Transfer
from ._path import Path
from ._sets import DescriptorSet, LoanSet, MemorySet

__version__: str = _VERSION
__all__ = [
    "AbortedError",
    "Agent",
    "Allocation",
    "Batch",
    "BusyError",
    "Descriptor",
    "DescriptorSet",
    "Error",
    "InvalidError",
    "Listener",
    "Loan",
    "LoanSet",
    "Memory",
    "MemorySet",
    "OutOfMemoryError",
    "Path",
    "Peer",
    "PeerLostError",
    "RefusedError",
    "StaleError",
    "SystemCallError",
    "TimedOutError",
    "Transfer",
    "WrongSecretError",
]

# Pickles and tracebacks then hold no name of a private module.
for _name in __all__:
    globals()[_name].__module__ = __name__
