"""The errors that this package raises."""

from importlib import metadata


class AdapterError(ValueError):
    """A config, a model or a saved adapter cannot be used as asked."""


class UnsupportedModelError(AdapterError):
    """Adaption prompts are not known to be right on this model."""

    def __init__(self, model_type: str, reason: str, advice: str = "Use LoRA for this model.") -> None:
        super().__init__(model_type, reason, advice)

    def __str__(self) -> str:
        return "Unsupported model type {!r} for adaption prompts: {}. {}".format(*self.args)


class SeamError(RuntimeError):
    """A library lacks a place that we patch, or a call went around it."""


def installed_version(library: str) -> str:
    return next((found.version for found in metadata.distributions(name=library)), "not installed")


def missing_seam(library: str, what: str) -> SeamError:
    return SeamError(
        f"{library} {installed_version(library)} has no {what}, which trl_gqa_adapter needs. Upgrade "
        f"trl_gqa_adapter, or install a version of {library} from its support table (docs/compatibility.md)."
    )
