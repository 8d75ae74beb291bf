"""The report that a user pastes into a bug report."""

import platform
import traceback
from collections.abc import Callable
from importlib import import_module

import trl_gqa_adapter
from trl_gqa_adapter.errors import installed_version

LIBRARIES = ("torch", "transformers", "peft", "trl", "accelerate", "datasets", "bitsandbytes", "deepspeed")
TOLERANCE = 1e-4


def report() -> int:
    """Print the report, and return the exit code."""
    print(f"trl_gqa_adapter {trl_gqa_adapter.__version__}, Python {platform.python_version()}, {platform.platform()}")
    for library in LIBRARIES:
        print(f"  {library:<13} {installed_version(library)}")

    print("\nSelf-test on a tiny grouped-query Llama")
    passed = [_attempt("apply the patches", _apply_patches)]
    if passed[0]:
        from trl_gqa_adapter.cli.doctor_checks import CHECKS

        passed += [_attempt(name, check) for name, check in CHECKS.items()]

    print("\nPatches")
    for name, reason, state in trl_gqa_adapter.status():
        print(f"  {state:<8} {name}: {reason}")
    print("\nAll is well." if all(passed) else "\nThe self-test FAILED.")
    return 0 if all(passed) else 1


def _apply_patches() -> None:
    trl_gqa_adapter.patch()
    for module in ("transformers.trainer", "transformers.models.llama.modeling_llama", "peft"):
        import_module(module)


def _attempt(name: str, check: Callable[[], float | None]) -> bool:
    try:
        error = check()
    except Exception:
        print(f"  FAILED   {name}\n{traceback.format_exc()}")
        return False
    passed = error is None or error < TOLERANCE
    print(f"  {'ok' if passed else 'FAILED':<8} {name}" + ("" if error is None else f" (relative error {error:.1e})"))
    return passed
