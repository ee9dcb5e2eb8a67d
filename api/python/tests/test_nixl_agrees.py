"""The same calls on NIXL's own wheel and on ours give the same results, exceptions and bytes."""

import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("nixl"), reason="`make test-python` installs NIXL")

SCRIPT = [sys.executable, Path(__file__).with_name("nixl_script.py"), "0", os.environ.get("NIXL_SEEDS", "3")]
LAUNCHER = [sys.executable, "-m", "udapl.nixl"]
# NIXL listens on every interface, so it gets a network that has only loopback.
ISOLATED = [
    "unshare",
    "--net",
    "--map-root-user",
    "sh",
    "-c",
    'PATH=$PATH:/usr/sbin ip link set lo up && exec "$@"',
    "sh",
]


def output(*command, **settings):
    environment = {**os.environ, "NIXL_LOG_LEVEL": "FATAL", "UCX_LOG_LEVEL": "fatal", "UCX_MODULES": "^ib", **settings}
    done = subprocess.run([*ISOLATED, *command], env=environment, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@functools.cache
def on_nixl():
    return output(*SCRIPT)


def test_seeded_scripts_agree(transport):
    (real, *expected), (ours, *seen) = on_nixl(), output(*LAUNCHER, *SCRIPT, UDAPL_TRANSPORTS=transport)
    assert (real, ours) == ("on nixl_cu12", "on udapl")
    assert sum("moved" in line for line in expected) > 100 and sum("raised" in line for line in expected) > 100
    for place, (one, other) in enumerate(zip(seen, expected, strict=False)):
        assert one == other, "\n".join(["after", *expected[max(place - 8, 0) : place]])
    assert len(seen) == len(expected)


SURFACE = """
import inspect, nixl
for name in "nixl_agent", "nixl_agent_config":
    for method, function in inspect.getmembers(getattr(nixl, name), callable):
        if method == "__init__" or method[0] != "_":
            print(name, method, *inspect.signature(function).parameters)
for module in nixl._bindings, nixl._utils:
    for name in dir(module):
        if name[0] != "_":
            print(name, getattr(getattr(nixl, name), "value", "") if name.isupper() else "")
for kind in nixl.nixlXferDList, nixl.nixlRegDList, nixl.nixlRemoteDList, nixl.nixlXferTelemetry:
    for name in dir(kind):
        if name[0] != "_":
            print(kind.__name__, name)
"""


def test_we_have_every_public_name_and_parameter():
    expected = output(sys.executable, "-c", SURFACE)
    assert len(expected) > 100
    assert set(expected) - set(output(*LAUNCHER, sys.executable, "-c", SURFACE)) == set()
