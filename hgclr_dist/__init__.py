"""Hierarchical text classifiers, trained with HGCLR."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hgclr_dist.commands.prepare import prepare
    from hgclr_dist.commands.train import train
    from hgclr_dist.config.schema import Config, Source
    from hgclr_dist.errors import UserError
    from hgclr_dist.evaluation.compare import compare
    from hgclr_dist.evaluation.evaluate import evaluate
    from hgclr_dist.inference.classifier import Classifier, Prediction

__all__ = ["Classifier", "Config", "Prediction", "Source", "UserError", "compare", "evaluate", "prepare", "train"]

_EXPORT_MODULES = {
    "Classifier": "inference.classifier",
    "Config": "config.schema",
    "Prediction": "inference.classifier",
    "Source": "config.schema",
    "UserError": "errors",
    "compare": "evaluation.compare",
    "evaluate": "evaluation.evaluate",
    "prepare": "commands.prepare",
    "train": "commands.train",
}


def __getattr__(name: str) -> Any:
    """Import each public name on first use, so that `hgclr --help` loads no torch and prediction loads no Ray."""
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_EXPORT_MODULES[name]}")
    return getattr(module, name)
