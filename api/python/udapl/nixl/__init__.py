"""NIXL's Python interface, on udapl. Under `udapl-nixl COMMAND`, `import nixl` gives this package."""

from ._api import *  # noqa: F403
from ._bindings import *  # noqa: F403
from ._utils import *  # noqa: F403
from .logging import get_logger as get_logger
