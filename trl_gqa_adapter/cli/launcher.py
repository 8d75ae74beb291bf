"""Runs a script, a module or a command with the patches on, in it and in every Python that it starts."""

import builtins
import os
import runpy
import shutil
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
    if _is_python_script(target):
        return _run_script(target, arguments)
    # An environment that was not activated has its commands beside its Python.
    command = shutil.which(target) or shutil.which(target, path=sysconfig.get_path("scripts"))
    if command is None:
        return _refuse(f"no such file or command: {target}")
    _turn_on()
    if os.name == "nt":  # where exec would return to the shell at once
        return subprocess.call([command, *arguments])
    os.execv(command, [command, *arguments])


def _is_python_script(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        first_line = file.readline(256)
    names_python = first_line.startswith(b"#!") and b"python" in first_line
    return path.endswith(".py") or names_python or not os.access(path, os.X_OK)


def _run_script(script: str, arguments: list[str]) -> int:
    path = os.path.abspath(script)
    sys.argv = [script, *arguments]
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    _turn_on()
    # runpy.run_path would make __file__ relative, and put our own __main__ back before the script's atexit hooks run.
    loader = SourceFileLoader("__main__", path)
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    exec(loader.source_to_code(loader.get_data(path), path), vars(main))
    return 0


def run_module(name: str, arguments: list[str]) -> int:
    sys.argv = ["-m", *arguments]
    _turn_on()
    parts = name.split(".")
    if not all(parts) or not all(util.find_spec(".".join(parts[: depth + 1])) for depth in range(len(parts))):
        return _refuse(f"no module named {name}")
    runpy.run_module(name, run_name="__main__", alter_sys=True)
    return 0


def _turn_on() -> None:
    others = os.environ.get("PYTHONPATH", "").split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    os.environ["PYTHONPATH"] = os.pathsep.join([STARTUP, *(folder for folder in others if folder != STARTUP)])
    patch()


def _refuse(message: str) -> int:
    print(f"trl_gqa_adapter: {message}", file=sys.stderr)
    return 2
