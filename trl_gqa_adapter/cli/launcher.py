"""Runs a script, a module or a command with the patches on, in it and in every Python that it starts."""

import builtins
import errno
import os
import runpy
import shutil
import signal
import subprocess
import sys
import sysconfig
from importlib import util
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from trl_gqa_adapter.patches import patch

STARTUP = str(Path(__file__).absolute().with_name("startup"))


def run(target: str, arguments: list[str]) -> int:
    command = _find_command(target)
    if command is None:
        return (
            _run_script(target, arguments) if os.path.isfile(target) else _refuse(f"no such file or command: {target}")
        )
    _turn_on()
    if os.name == "nt":  # where exec would return to the shell at once
        return subprocess.call([command, *arguments])
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execv(command, [command, *arguments])
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # a shell takes a file without a #! line for one of its own
            os.execv("/bin/sh", ["sh", command, *arguments])
        return _refuse(f"cannot start {command}, whose first line is {_first_line(command)!r}: {error.strerror}")


def _find_command(target: str) -> str | None:
    """The file that a shell would start, unless the target is a Python script for this Python to run."""
    is_here = os.path.isfile(target)
    if target.endswith(".py") and is_here and (os.name == "nt" or os.sep not in target or not _has_shebang(target)):
        return None
    # An environment that was not activated has its commands beside its Python.
    found = shutil.which(target) or shutil.which(target, path=sysconfig.get_path("scripts"))
    return found or (shutil.which(os.path.abspath(target)) if is_here else None)


def _has_shebang(path: str) -> bool:
    return _first_line(path).startswith("#!")


def _first_line(path: str) -> str:
    with open(path, "rb") as file:
        return file.readline(256).decode(errors="replace")


def _run_script(script: str, arguments: list[str]) -> int:
    path = os.path.abspath(script)
    sys.argv = [script, *arguments]
    _search_first(os.path.dirname(os.path.realpath(script)))
    _turn_on()
    # runpy.run_path would make __file__ relative, and put our own __main__ back before the script's atexit hooks run.
    loader = SourceFileLoader("__main__", path)
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    exec(loader.source_to_code(loader.get_data(path), path), vars(main))
    return 0


def run_module(name: str, arguments: list[str]) -> int:
    sys.argv = ["-m", *arguments]
    _search_first(os.getcwd())
    _turn_on()
    parts = name.split(".")
    if not all(parts) or not all(util.find_spec(".".join(parts[: depth + 1])) for depth in range(len(parts))):
        return _refuse(f"no module named {name}")
    runpy.run_module(name, run_name="__main__", alter_sys=True)
    return 0


def _search_first(folder: str) -> None:
    """As Python would for the target, in place of the folder that it chose for us."""
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = folder


def _turn_on() -> None:
    others = os.environ.get("PYTHONPATH", "").split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    os.environ["PYTHONPATH"] = os.pathsep.join([STARTUP, *(folder for folder in others if folder != STARTUP)])
    patch()


def _refuse(message: str) -> int:
    print(f"trl_gqa_adapter: {message}", file=sys.stderr)
    return 2
