"""The error for a layer call that the seam did not see exactly once."""

from typing import Any

from trl_gqa_adapter import switch
from trl_gqa_adapter.errors import SeamError, installed_version


def bypassed(attention: Any, what_happened: str) -> SeamError:
    where = f"{type(attention).__name__} in transformers {installed_version('transformers')}"
    if not switch.patched:
        return SeamError(
            f"{where} holds an adaption prompt, but trl_gqa_adapter's patches are off. Import trl_gqa_adapter.auto "
            "first, or call trl_gqa_adapter.patch()."
        )
    return SeamError(
        f"{where} {what_happened}, so its adaption prompt cannot be applied. Another library has probably replaced "
        "the layer's forward, its attention function or its rotation. Turn that off, or call "
        "trl_gqa_adapter.unpatch() and then patch() after it. Otherwise install a transformers version from the "
        "support table (docs/compatibility.md)."
    )


def check_reached_once(attention: Any, times: int) -> None:
    if times != 1:
        raise bypassed(attention, f"reached the patched attention step {times} times in one call, not once")
