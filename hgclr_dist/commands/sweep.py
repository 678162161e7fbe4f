"""`hgclr tune` and `hgclr ablate`: many runs in parallel, over a grid of settings or the paper's ablations."""

import hashlib
import itertools
import json
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from hgclr_dist.artifacts.records import read_step_records
from hgclr_dist.artifacts.run_directory import RunDirectory
from hgclr_dist.config.schema import Config, MethodConfig
from hgclr_dist.errors import UserError
from hgclr_dist.pretrained.download import resolve_model_name
from hgclr_dist.ray_backend.connection import connect_to_ray
from hgclr_dist.storage.path import StoragePath

Overrides = Mapping[str, Any]
"""Values by their dotted setting names."""

TRIALS_DIRECTORY_NAME = "trials"
BEST_RECIPE_NAME = "best.yaml"
BEST_RECIPE_SECTIONS = ("source", "model", "method", "train")
MAX_TRIAL_NAME_LENGTH = 120

FULL_METHOD = "full"
RANDOM_MASKING = "random masking"  # Its overrides depend on the results of the full method.
ABLATIONS: dict[str, Overrides] = {
    FULL_METHOD: {},
    "flat": {"method.positives": "none"},
    "GCN": {"method.graph": "gcn"},
    "GAT": {"method.graph": "gat"},
    "no graph encoder": {"method.graph": "none"},
    "no contrastive loss": {"method.contrast_weight": 0},
    "no names": {"method.names": False},
    "no spatial term": {"method.spatial": False},
    "no edge term": {"method.edges": False},
    "dropout": {"method.positives": "dropout"},
    "adversarial": {"method.positives": "adversarial"},
}


@dataclass(frozen=True)
class Variant:
    """One combination of settings, with a trial for each seed."""

    name: str
    trial_configs: list[Config]
    trial_scores: list[dict[str, float]]
    """Each trial's `micro_f1` and `macro_f1` on dev."""

    def compute_mean(self, metric: str) -> float:
        """Return the mean of a metric over the seeds."""
        return statistics.fmean(scores[metric] for scores in self.trial_scores)

    def compute_stdev(self, metric: str) -> float | None:
        """Return the sample standard deviation of a metric, or None for one seed."""
        values = [scores[metric] for scores in self.trial_scores]
        return statistics.stdev(values) if len(values) > 1 else None


def run_grid_search(
    config: Config, grid: Mapping[str, Sequence[Any]] | None = None, seed_count: int = 1
) -> list[Variant]:
    """Train every combination in `grid`, and write the one with the highest mean dev Macro-F1 to best.yaml.

    Returns:
        All variants, the best first.
    """
    grid = grid or _build_default_grid(config.method)
    overrides_by_name = {}
    for values in itertools.product(*grid.values()):
        overrides = dict(zip(grid, values, strict=True))
        overrides_by_name[" ".join(f"{name}={value}" for name, value in overrides.items())] = overrides
    variants = _run_variants(config, overrides_by_name, seed_count)
    variants.sort(key=lambda variant: variant.compute_mean("macro_f1"), reverse=True)
    _write_recipe(variants[0].trial_configs[0], StoragePath(str(config.out)) / BEST_RECIPE_NAME)
    return variants


def run_ablations(config: Config, seed_count: int = 3, selected_names: Sequence[str] = ()) -> list[Variant]:
    """Train the rows of the paper's ablation tables: all of them, or `selected_names` and the full method."""
    valid_names = [*ABLATIONS, RANDOM_MASKING]
    if unknown_names := set(selected_names) - set(valid_names):
        raise UserError(f"There is no ablation {min(unknown_names)!r}. Choose from: {', '.join(valid_names)}.")
    names = {FULL_METHOD, *(selected_names or valid_names)}
    variants = _run_variants(config, {name: ABLATIONS[name] for name in ABLATIONS if name in names}, seed_count)
    if RANDOM_MASKING in names:
        overrides = _build_random_masking_overrides(variants[0].trial_configs[0])
        variants += _run_variants(config, {RANDOM_MASKING: overrides}, seed_count)
    return variants


def _build_default_grid(method: MethodConfig) -> dict[str, list[float]]:
    grid = {"method.threshold": [0.005, 0.02]} if method.view == "paper" else {"method.keep_share": [0.1, 0.5]}
    grid["method.contrast_weight"] = [round(method.contrast_weight * factor, 6) for factor in (0.3, 1, 3)]
    return grid


def _build_random_masking_overrides(full_method_config: Config) -> Overrides:
    """Keep the same fraction of tokens as the selector did. The compact view's fraction is already `keep_share`."""
    overrides: dict[str, Any] = {"method.positives": "random"}
    if full_method_config.method.view == "paper":
        records = read_step_records(RunDirectory(StoragePath(str(full_method_config.out))).metrics_file)
        overrides["method.keep_share"] = round(statistics.fmean(record["kept"] for record in records), 3)
    return overrides


def _write_recipe(config: Config, file: StoragePath) -> None:
    """Write the explicit settings that affect the trained model, without credentials."""
    explicit_settings = config.get_explicit_settings()
    redacted_settings = config.to_redacted_dict()
    recipe = {
        section: {name: redacted_settings[section][name] for name in explicit_settings[section]}
        for section in BEST_RECIPE_SECTIONS
    }
    file.write_atomically(yaml.safe_dump(recipe, sort_keys=False).encode())


def _run_variants(config: Config, overrides_by_name: Mapping[str, Overrides], seed_count: int) -> list[Variant]:
    """Train each variant with each seed. A trial is an ordinary run in its own directory, so a sweep can resume."""
    config.validate_for_training()
    if seed_count < 1:
        raise UserError(f"--seeds must be at least 1, got {seed_count}.")
    directory = StoragePath(str(config.out)).absolute()
    existing_names = {path.name for path in directory.list_directory()}
    if directory.is_file() or existing_names - {TRIALS_DIRECTORY_NAME, BEST_RECIPE_NAME}:
        raise UserError(f"{directory} already exists and is not a sweep. Choose another --out.")
    configs_by_name = {
        name: build_trial_configs(config, name, overrides, seed_count) for name, overrides in overrides_by_name.items()
    }
    with connect_to_ray(config.cluster):
        from hgclr_dist.ray_backend.tune_job import run_trials

        scores_by_url = run_trials(_train_trial, list(itertools.chain(*configs_by_name.values())), config.cluster)
    return [
        Variant(name, trial_configs, [scores_by_url[str(trial.out)] for trial in trial_configs])
        for name, trial_configs in configs_by_name.items()
    ]


def build_trial_configs(config: Config, variant_name: str, overrides: Overrides, seed_count: int) -> list[Config]:
    """Return a variant's settings for each seed, with absolute paths and one in-process worker."""
    urls = {"data": config.data, "taxonomy": config.taxonomy, "init_from": config.init_from}
    absolute_urls = {name: StoragePath(url).absolute().url for name, url in urls.items() if url}
    variant = config.with_dotted_overrides(overrides)
    variant = variant.with_overrides(**absolute_urls, cluster={"workers": 1, "min_workers": None, "address": None})
    if variant.model.encoder:
        variant = variant.with_overrides(model={"encoder": resolve_model_name(variant.model.encoder)})
    variant.validate_for_training()

    readable_name = re.sub(r"[^A-Za-z0-9.=]+", "-", variant_name)[:MAX_TRIAL_NAME_LENGTH]
    digest = hashlib.sha256(json.dumps(overrides, sort_keys=True, default=str).encode()).hexdigest()[:6]
    trials_directory = StoragePath(str(config.out)).absolute() / TRIALS_DIRECTORY_NAME
    return [
        variant.with_overrides(
            out=(trials_directory / f"{readable_name}-{digest}-seed{seed}").url, train={"seed": seed}
        )
        for seed in range(variant.train.seed, variant.train.seed + seed_count)
    ]


def _train_trial(config: Config) -> dict[str, float]:
    from hgclr_dist.commands.train import train  # Only the workers need to import the model.

    scores = train(config).scores
    return {"micro_f1": scores["micro_f1"], "macro_f1": scores["macro_f1"]}
