"""Whether the patches are on. It stands alone so that adapters can ask without importing the patches."""

from trl_gqa_adapter.errors import SeamError

patched = False


def require_patches(action: str) -> None:
    if not patched:
        raise SeamError(
            f"Cannot {action} while trl_gqa_adapter's patches are off. Import trl_gqa_adapter.auto first, or call "
            "trl_gqa_adapter.patch()."
        )
