"""A program on NIXL's interface, which also runs on NIXL. One side reads the other's pages and writes them back.

    udapl-nixl python nixl_program.py --listen 7000
    udapl-nixl python nixl_program.py --connect HOST 7000

They swap metadata through that port, so two hosts need the same UDAPL_SECRET. The log says which path they use.
"""

import argparse
import ctypes
import random
import time
from typing import Any

from nixl._api import nixl_agent, nixl_agent_config

PAGE, PAGES = 4096, 256
PAUSE = 0.01


def register(agent: Any, pool: bytearray) -> Any:
    """Gives a list of its pages."""
    base = ctypes.addressof(ctypes.c_char.from_buffer(pool))
    agent.register_memory([(base, len(pool), 0, "")], "DRAM")
    return agent.get_xfer_descs([(base + page * PAGE, PAGE, 0) for page in range(PAGES)], "DRAM")


def reversed_pages(data: bytes) -> bytes:
    return b"".join(data[page * PAGE : (page + 1) * PAGE] for page in reversed(range(PAGES)))


def next_notification(agent: Any, sender: str) -> bytes:
    while not agent.update_notifs().get(sender):
        time.sleep(PAUSE)
    return bytes(agent.notifs[sender].pop(0))


def own(port: int, data: bytes, pool: bytearray) -> None:
    agent = nixl_agent("owner", nixl_agent_config(enable_listen_thread=True, listen_port=port))
    pool[:] = data
    pages = register(agent, pool)
    print("listening", flush=True)
    while not agent.check_remote_metadata("initiator"):
        time.sleep(PAUSE)
    agent.send_notif("initiator", agent.get_serialized_descs(pages))
    assert [next_notification(agent, "initiator") for _ in range(2)] == [b"READ", b"WRITE"]
    assert pool == reversed_pages(data)
    print("the pages came back right")


def initiate(host: str, port: int, data: bytes, pool: bytearray) -> None:
    agent = nixl_agent("initiator")
    local = agent.prep_xfer_dlist("NIXL_INIT_AGENT", register(agent, pool))
    agent.send_local_metadata(host, port)
    remote_pages = agent.deserialize_descs(next_notification(agent, "owner"))
    agent.fetch_remote_metadata("owner", host, port)
    while not agent.check_remote_metadata("owner", remote_pages):
        time.sleep(PAUSE)
    remote, forwards = agent.prep_xfer_dlist("owner", remote_pages), list(range(PAGES))
    for operation, order in ("READ", forwards[::-1]), ("WRITE", forwards):
        handle = agent.make_prepped_xfer(operation, local, forwards, remote, order, operation)
        state = agent.transfer(handle)
        while state == "PROC":
            time.sleep(PAUSE)
            state = agent.check_xfer_state(handle)
        agent.release_xfer_handle(handle)
    assert pool == reversed_pages(data)
    print("the pages arrived right")
    if hasattr(agent, "udapl_paths"):
        print(*agent.udapl_paths("owner"), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    role = parser.add_mutually_exclusive_group(required=True)
    role.add_argument("--listen", type=int, metavar="PORT")
    role.add_argument("--connect", nargs=2, metavar=("HOST", "PORT"))
    arguments, data, pool = parser.parse_args(), random.Random(0).randbytes(PAGES * PAGE), bytearray(PAGES * PAGE)
    if arguments.connect:
        initiate(arguments.connect[0], int(arguments.connect[1]), data, pool)
    else:
        own(arguments.listen, data, pool)


if __name__ == "__main__":
    main()
