"""Tries every causal-LM type of the installed transformers, and prints which could join the table.

python tests/support/sweep_families.py [TYPE ...]
"""

import sys
import tempfile

import torch
import transformers
from family_checks import check_family
from family_models import family_model
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import trl_gqa_adapter

MOST_PARAMETERS = 30_000_000


def try_type(model_type):
    with torch.device("meta"):
        if family_model(model_type).num_parameters() > MOST_PARAMETERS:
            return "has no tiny shape in family_models.py"
    base = family_model(model_type)
    trl_gqa_adapter.register_model_type(base)
    with tempfile.TemporaryDirectory() as folder:
        check_family(base, folder)
    return "passes"


if __name__ == "__main__":
    trl_gqa_adapter.patch()
    transformers.logging.set_verbosity_error()
    for model_type in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            verdict = try_type(model_type)
        except Exception as error:
            verdict = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        print(model_type, verdict, flush=True)
