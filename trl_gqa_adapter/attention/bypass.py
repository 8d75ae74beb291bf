"""The error for a layer call that the seam did not see exactly once."""

from trl_gqa_adapter import patch_state
from trl_gqa_adapter.errors import SeamError, installed_version


def bypassed(layer_class: str, what_happened: str) -> SeamError:
    where = f"{layer_class} in transformers {installed_version('transformers')}"
    if not patch_state.patched:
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


def check_reached_once(attention: object, times: int) -> None:
    if times != 1:
        what_happened = f"reached the patched attention step {times} times in one call, not once"
        raise bypassed(type(attention).__name__, what_happened)
