"""How the benchmarks run a prepared transfer of NIXL's."""

from collections.abc import Callable
from typing import Any


def runner(agent: Any, request: Any) -> Callable[[], None]:
    """Gives a function that posts the request, and spins until it is done."""

    def run() -> None:
        state = agent.transfer(request)
        while state == "PROC":
            state = agent.check_xfer_state(request)
        if state != "DONE":
            raise SystemExit(f"NIXL's transfer ended as {state}")

    return run
