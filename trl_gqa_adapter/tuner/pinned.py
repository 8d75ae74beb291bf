"""Makes an adapter's extras into a piece of the base, for a merge or for the adapter that is stacked on it."""

from torch import nn
from transformers import PreTrainedModel

from trl_gqa_adapter.models.base_weights import execution_device
from trl_gqa_adapter.tuner.extra_modules import Extra, replace_modules, running_modules


class PinnedModules:
    """Swaps a lower adapter's extras for the modules that they run, until `release`.

    PEFT switches, trains and saves every extra in a model by the adapter's name alone, whoever made it.
    """

    def __init__(self) -> None:
        self.extras: dict[nn.Module, Extra] = {}  # by the module that stands in
        self.has_untied = False

    def pin(self, model: PreTrainedModel, extras: list[Extra]) -> None:
        if not extras:
            return
        stand_ins = running_modules(extras)
        replace_modules(model, stand_ins)
        self.extras = {module: extra for extra, module in stand_ins.items()}
        head = model.get_output_embeddings()
        if head is not None and getattr(model.config, "tie_word_embeddings", False):
            self.has_untied = head.weight is not model.get_input_embeddings().weight
            model.config.tie_word_embeddings = not self.has_untied  # or tie_weights() would overwrite a trained copy

    def release(self, model: PreTrainedModel) -> None:
        for module, extra in self.extras.items():
            if not any(parameter.is_meta for parameter in extra.parameters()):
                extra.to(execution_device(module))  # the model may have moved without it
        replace_modules(model, self.extras)
        if self.has_untied:
            model.config.tie_word_embeddings = True
        self.extras, self.has_untied = {}, False
