"""usage: udapl-nixl COMMAND [ARGUMENT...]

Runs a command so that `import nixl` gives udapl's module, in its children too. It does that by adding a folder to
PYTHONPATH. Every process that takes part in a transfer must be run so."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def _fail(status: int, why: str) -> NoReturn:
    print(why, file=sys.stderr)
    sys.exit(status)


def main() -> None:
    command = sys.argv[1:]
    if command[:1] in (["-h"], ["--help"]):
        return print(__doc__)
    if command[:1] == ["--"]:
        del command[0]
    elif command and command[0].startswith("-"):
        _fail(2, f"udapl-nixl: there is no option {command[0]}\n{__doc__}")
    if not command or not command[0]:
        _fail(2, __doc__)
    folder = str(Path(__file__).resolve().with_name("_path"))
    if os.pathsep in folder:
        _fail(1, f"udapl-nixl: PYTHONPATH cannot name {folder}, which has a '{os.pathsep}'")
    # An empty entry would add the current folder.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    # Python ignores these, and the command would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        _fail(127 if isinstance(error, FileNotFoundError) else 126, f"udapl-nixl: {command[0]}: {error.strerror}")


if __name__ == "__main__":
    main()
