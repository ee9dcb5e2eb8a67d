"""NIXL's agent. Its names, arguments and results are NIXL's; `docs/moving-from-nixl.md` lists what differs."""

from __future__ import annotations

import atexit
import os
import pickle
import secrets
from collections.abc import Sequence
from typing import Any, NoReturn

from .. import _log, _native
from . import _descs, _exchange, _lists, _metadata
from ._bindings import DEFAULT_COMM_PORT, nixl_thread_sync_t, nixl_xfer_op_t, nixlXferTelemetry
from ._errors import nixlBackendError, nixlInvalidParamError, nixlNotFoundError, nixlNotSupportedError
from ._errors import nixlRemoteDisconnectError as _Disconnected
from ._lists import nixlRegDList, nixlRemoteDList, nixlXferDList, table_of_list
from .logging import get_logger

__all__ = [
    "DEFAULT_COMM_PORT",
    "nixl_agent",
    "nixl_agent_config",
    "nixl_backend_handle",
    "nixl_prepped_dlist_handle",
    "nixl_thread_sync_t",
    "nixl_xfer_handle",
]

nixl_backend_handle = int
nixl_prepped_dlist_handle = _native.nixl_prepped_dlist_handle
nixl_xfer_handle = _native.nixl_xfer_handle

_Text = bytes | str
_Names = Sequence[str]

# Programs ask for the transport by this name.
_BACKEND = "UCX"
_OTHER_NETWORKS = ("GPUNETIO", "LIBFABRIC", "Mooncake", "UCCL", "UCX_MO")
_STORAGE = ("AZURE_BLOB", "GDS", "GDS_MT", "GUSLI", "HF3FS", "INFINIA", "OBJ", "POSIX")
_NO_BACKEND = f"the agent has no back end; call create_backend('{_BACKEND}')"

logger = get_logger("api")
atexit.register(_native.close_nixl_agents)


def _refusal_of(backend: str) -> Exception:
    if backend in _STORAGE:
        return nixlNotSupportedError.because(f"udapl has no storage back end, and so no {backend}")
    kind = nixlNotSupportedError if backend in _OTHER_NETWORKS else nixlNotFoundError
    return kind.because(f"udapl has no back end {backend}; it serves as '{_BACKEND}', over shared memory, RDMA and TCP")


class nixl_agent_config:
    """An agent always makes progress and is safe under threads, so the settings for those change nothing."""

    def __init__(
        self,
        enable_prog_thread: bool = True,
        enable_listen_thread: bool = False,
        listen_port: int = DEFAULT_COMM_PORT,
        capture_telemetry: bool = False,
        num_threads: int = 0,
        backends: _Names = (_BACKEND,),
        sync_mode: nixl_thread_sync_t | None = None,
    ) -> None:
        if not isinstance(sync_mode, nixl_thread_sync_t | None):
            raise TypeError(f"sync_mode is a nixl_thread_sync_t, not '{type(sync_mode).__name__}'")
        self.enable_pthread = enable_prog_thread
        self.enable_listen = enable_listen_thread
        self.port = listen_port
        self.capture_telemetry = capture_telemetry
        self.num_threads = num_threads
        self.backends = list(backends)
        self.sync_mode = sync_mode


class nixl_agent(_native.NixlCalls):
    """Registers memory, and transfers between it and that of the agents whose metadata it has loaded.

    Only those who are given its own metadata can reach it. The data is not encrypted.
    """

    def __init__(self, agent_name: str, nixl_conf: nixl_agent_config | None = None, instantiate_all: bool = False):
        config = nixl_conf or nixl_agent_config()
        if not agent_name:
            raise ValueError("an agent needs a name")
        if _BACKEND not in config.backends:
            for backend in config.backends:
                if backend in _STORAGE + _OTHER_NETWORKS:
                    raise _refusal_of(backend)
        self.name = agent_name
        self.notifs: dict[str, list[bytes]] = {}
        self.backends: dict[str, nixl_backend_handle] = {}
        self.backend_mems: dict[str, list[str]] = {}
        self.backend_options: dict[str, dict[str, str]] = {}
        self.plugin_list = [_BACKEND]
        self.nixl_mems = dict(_descs.MEMORY_TYPES)
        self.nixl_ops = {"READ": nixl_xfer_op_t.NIXL_READ, "WRITE": nixl_xfer_op_t.NIXL_WRITE}

        _log.start()
        self._name = os.fsdecode(agent_name)
        self._identity, self._secret = secrets.token_bytes(16), secrets.token_bytes(32)
        self._takes_ipv6 = _metadata.has_only_ipv6()
        host = "[::]" if self._takes_ipv6 else "0.0.0.0"
        is_asked_for = os.environ.get("NIXL_TELEMETRY_ENABLE", "").lower() in ("y", "yes", "on", "1", "true", "enable")
        has_telemetry = bool(config.capture_telemetry) or is_asked_for
        self._agent = _native.NixlAgent(self._name, self._identity, self._secret, f"{host}:0", has_telemetry)
        for backend in config.backends:
            if backend == _BACKEND:
                self.create_backend(backend)
            else:
                logger.warning("skipping a back end: %s", _refusal_of(backend))
        if config.enable_listen:
            _exchange.listen(self, host, config.port)

    # Back ends

    def get_plugin_list(self) -> list[str]:
        return self.plugin_list

    def get_plugin_mem_types(self, backend: str) -> list[str]:
        return ["DRAM_SEG", "VRAM_SEG"] if backend == _BACKEND else []

    def get_plugin_params(self, backend: str) -> dict[str, str]:
        return {}

    def get_backend_mem_types(self, backend: str) -> list[str]:
        return self.backend_mems.get(backend, [])

    def get_backend_params(self, backend: str) -> dict[str, str]:
        return self.backend_options.get(backend, {})

    def create_backend(self, backend: str, initParams: dict[str, str] | None = None) -> None:
        """Takes UCX's parameters, none of which has any effect."""
        if backend != _BACKEND:
            raise _refusal_of(backend)
        if backend in self.backends:
            raise nixlInvalidParamError.because(f"the agent has the back end {backend} already")
        self.backends[backend] = 1
        self.backend_mems[backend] = self.get_plugin_mem_types(backend)
        self.backend_options[backend] = dict(initParams or {})
        ignored = f", which ignores {', '.join(initParams)}" if initParams else ""
        logger.info("agent %s: the back end %s is udapl %s%s", self._name, backend, _native.VERSION, ignored)

    def _check_backends(self, backends: _Names | None) -> None:
        for backend in backends or ():
            if backend not in self.backends:
                raise KeyError(backend)

    # Descriptors

    def get_xfer_descs(self, descs: Any, mem_type: str | None = None) -> Any:
        """Takes tuples of address, length and device, an Nx3 array of those, a tensor, or a list of tensors."""
        return _descs.convert(nixlXferDList, descs, mem_type)

    def get_reg_descs(self, descs: Any, mem_type: str | None = None) -> Any:
        """The same for `register_memory`. Its tuples have a string too, which only storage uses."""
        return _descs.convert(nixlRegDList, descs, mem_type)

    def get_remote_descs(self, descs: Any, mem_type: str | None = None) -> Any:
        return _descs.convert(nixlRemoteDList, descs, mem_type)

    def get_serialized_descs(self, descs: object) -> bytes:
        return pickle.dumps(descs)

    def deserialize_descs(self, serialized_descs: bytes) -> Any:
        """As in NIXL, this is `pickle.loads`, so the sender can run any code here."""
        return pickle.loads(serialized_descs)

    # Memory

    def register_memory(self, reg_list: Any, mem_type: str | None = None, backends: _Names = ()) -> Any:
        """Lets peers read and write the ranges. The program must keep them until it has deregistered them."""
        descs = self.get_reg_descs(reg_list, mem_type)
        self._check_backends(backends)
        if descs is not None and not self.backends:
            raise nixlNotFoundError.because(_NO_BACKEND)
        table = table_of_list(descs, nixlRegDList)
        if not table:
            raise nixlBackendError.because("the list has no descriptor")
        self._agent.register(table)
        return descs

    def deregister_memory(self, dereg_list: nixlRegDList, backends: _Names = ()) -> None:
        """Aborts this agent's transfers on the ranges. Once it has returned, no peer reads or changes them either."""
        self._check_backends(backends)
        self._agent.deregister(table_of_list(dereg_list, nixlRegDList))

    def query_memory(self, reg_list: Any, backend: str, mem_type: str | None = None) -> NoReturn:
        if backend not in self.backends:
            raise ValueError(f"the agent has no back end '{backend}'")
        raise nixlNotSupportedError.because("only storage can be queried, and udapl has no storage back end")

    def prep_mem_view(self, dlist: Any, *, backends: _Names | None = None) -> NoReturn:
        raise nixlNotSupportedError.because("memory views are for a GPU's kernels, and udapl has none")

    def release_mem_view(self, mvh: int) -> None:
        """There is none to release."""

    # Metadata

    def _metadata(self, table: bytes | None, has_contact: bool) -> bytes:
        if not self.backends:
            raise nixlInvalidParamError.because(_NO_BACKEND)
        contact = (self._secret, self._agent.port, self._takes_ipv6) if has_contact else None
        return _metadata.encode(self._name, self._identity, contact, self._agent.describe(table))

    def get_agent_metadata(self) -> bytes:
        """Whoever has this can read and write all the memory that is registered now. Keep it as a password."""
        return self._metadata(None, True)

    def get_partial_agent_metadata(
        self, descs: nixlRegDList, inc_conn_info: bool = False, backends: _Names = ()
    ) -> bytes:
        """The metadata of some registered ranges. With `inc_conn_info`, or with no range, it admits its holder."""
        self._check_backends(backends)
        table = table_of_list(descs, nixlRegDList)
        return self._metadata(table, inc_conn_info or not table)

    def add_remote_agent(self, metadata: bytes) -> bytes:
        """Loads an agent's metadata, connects to it, and gives its name. If that fails, so does the first transfer."""
        theirs = _metadata.decode(metadata)
        if not self.backends:
            raise nixlBackendError.because(_NO_BACKEND)
        if self._agent.load(theirs.name, theirs.identity, theirs.contact, theirs.regions):
            try:
                carrying, lines = self._agent.paths(theirs.name)
                logger.info("agent %s reaches %s by %s", self._name, theirs.name, " and ".join(carrying))
                logger.debug("its paths are: %s", "; ".join(lines))
            except (_Disconnected, nixlNotFoundError) as error:
                logger.warning("agent %s cannot reach %s: %s", self._name, theirs.name, error)
        return theirs.name.encode()

    def remove_remote_agent(self, agent: _Text) -> None:
        """Forgets its metadata. Transfers that are running go on."""
        self._agent.remove(agent)

    def check_remote_metadata(self, agent: _Text, descs: nixlXferDList | None = None) -> bool:
        """Whether that agent is loaded, with regions that hold `descs`. It asks the agent nothing."""
        try:
            return self._agent.knows(agent, b"" if descs is None else table_of_list(descs, nixlXferDList))
        except nixlNotFoundError:
            return False

    def make_connection(self, remote_agent: _Text, backends: _Names = ()) -> None:
        """Loading the metadata has connected. This raises what came of that."""
        self._check_backends(backends)
        self._agent.paths(remote_agent)

    def udapl_paths(self, remote_agent: _Text) -> list[str]:
        """A line on each path to that agent: whether it is up, the bytes that it has carried, and any fault."""
        return self._agent.paths(remote_agent)[1]

    def send_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        """Has the agent that listens there load this one."""
        _exchange.request(ip_addr, port, _exchange.SEND, self.get_agent_metadata())

    def send_partial_agent_metadata(
        self,
        descs: nixlRegDList,
        inc_conn_info: bool = False,
        backends: _Names = (),
        ip_addr: str = "",
        port: int = DEFAULT_COMM_PORT,
        label: str = "",
    ) -> None:
        _exchange.request(
            ip_addr, port, _exchange.SEND, self.get_partial_agent_metadata(descs, inc_conn_info, backends)
        )

    def fetch_remote_metadata(
        self, remote_agent: str, ip_addr: str = "", port: int = DEFAULT_COMM_PORT, label: str = ""
    ) -> None:
        """Loads the agent that listens there."""
        if metadata := _exchange.request(ip_addr, port, _exchange.FETCH):
            self.add_remote_agent(metadata)

    def invalidate_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        """Has the agent that listens there remove this one."""
        _exchange.request(ip_addr, port, _exchange.INVALIDATE, self._name.encode())

    # Transfers. The base class has the calls that each one needs.

    def prep_xfer_dlist(
        self, agent_name: _Text, xfer_list: Any, mem_type: str | None = None, backends: _Names = ()
    ) -> nixl_prepped_dlist_handle:
        """Looks descriptors up once, for `make_prepped_xfer`. For this side's, the name is "NIXL_INIT_AGENT" or empty.

        It also takes an Nx5 array, whose rows are runs: address, length, device, stride and count.
        """
        self._check_backends(backends)
        if not (_lists.is_array(xfer_list) and xfer_list.shape[1:] == (5,)):
            table = table_of_list(self.get_xfer_descs(xfer_list, mem_type), nixlXferDList)
            return self._agent.prepare(agent_name, table, False)
        if mem_type is None:
            raise ValueError("an array of runs needs a mem_type")
        table = _lists.with_type(_lists.table_of_array(xfer_list, 5), _descs.MEMORY_TYPES[mem_type])
        return self._agent.prepare(agent_name, table, True)

    def initialize_xfer(
        self,
        operation: str,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: _Text,
        notif_msg: _Text = b"",
        backends: _Names = (),
    ) -> nixl_xfer_handle:
        """Makes a "READ" or a "WRITE" between two lists. The peer gets `notif_msg` after all the data."""
        if backends:
            self._check_backends(backends)
        ours, theirs = table_of_list(local_descs, nixlXferDList), table_of_list(remote_descs, nixlXferDList)
        return self._agent.request(operation, ours, theirs, remote_agent, notif_msg)

    def get_xfer_telemetry(self, handle: nixl_xfer_handle) -> nixlXferTelemetry:
        return nixlXferTelemetry(*handle._telemetry())

    def estimate_xfer_cost(self, req_handle: nixl_xfer_handle) -> tuple[int, int, str]:
        """There is no estimate, and this is how NIXL says so."""
        return 0, 0, "UNKNOWN"

    def query_xfer_backend(self, handle: nixl_xfer_handle) -> str:
        return _BACKEND

    def release_dlist_handle(self, handle: nixl_prepped_dlist_handle) -> None:
        handle.release()

    # Notifications

    def send_notif(self, remote_agent_name: _Text, notif_msg: _Text, backend: str | None = None) -> None:
        """Sends up to 1 MiB. It waits only while 64 MiB of earlier ones have yet to leave."""
        if backend is not None:
            self._check_backends([backend])
        if not self.backends:
            raise nixlBackendError.because(_NO_BACKEND)
        self._agent.notify(remote_agent_name, notif_msg)

    def _take_notifications(self, lists: dict[str, list[bytes]], backends: _Names) -> dict[str, list[bytes]]:
        if backends:
            self._check_backends(backends)
        if not self.backends:
            raise nixlBackendError.because(_NO_BACKEND)
        return self._agent.take_notifications(lists)

    def get_new_notifs(self, backends: _Names = ()) -> dict[str, list[bytes]]:
        """Those that have arrived since the last call, by their senders' names. It never blocks."""
        return self._take_notifications({}, backends)

    def update_notifs(self, backends: _Names = ()) -> dict[str, list[bytes]]:
        """Adds those that have arrived to `notifs`, and gives that."""
        self.notifs = self._take_notifications({name: list(kept) for name, kept in self.notifs.items()}, backends)
        return self.notifs

    def check_remote_xfer_done(
        self, remote_agent_name: _Text, lookup_tag: bytes, backends: _Names = (), tag_is_prefix: bool = True
    ) -> bool:
        """Takes out of `notifs` the first from that agent which begins with the tag, or else which has it."""
        kept = self._take_notifications(self.notifs, backends).get(os.fsdecode(remote_agent_name), [])
        for place, notification in enumerate(kept):
            if notification.startswith(lookup_tag) if tag_is_prefix else lookup_tag in notification:
                del kept[place]
                return True
        return False
