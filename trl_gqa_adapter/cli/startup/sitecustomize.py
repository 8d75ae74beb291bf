"""Python imports this as it starts, in every process under `run`. That may be any Python, so it asks little of it."""

import os
import sys
from importlib import import_module, machinery, util

HERE = os.path.dirname(os.path.abspath(__file__))


def _load(name: str, folders: "list[str]") -> None:
    spec = machinery.PathFinder.find_spec(name, folders)
    if spec is not None and spec.loader is not None:
        module = sys.modules[name] = util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _patch() -> None:
    if sys.version_info >= (3, 10) and util.find_spec("wrapt"):  # noqa: UP036
        _load("trl_gqa_adapter", [os.path.normpath(os.path.join(HERE, "..", "..", ".."))])  # the copy that ran `run`
        import_module("trl_gqa_adapter.auto")
    elif util.find_spec("transformers"):
        sys.stderr.write("trl_gqa_adapter: " + sys.executable + " runs unpatched. Install this package for it.\n")


if __name__ == "sitecustomize":
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != HERE]
    _patch()
    _load("sitecustomize", sys.path)  # the user's or the system's own, which this one hides
