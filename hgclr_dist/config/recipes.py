"""Reads recipes: YAML files with the sections of `Config`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from hgclr_dist.errors import UserError


def merge_settings(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with `overrides` applied, section by section. An empty YAML section changes nothing."""
    merged = dict(base)
    for key, value in overrides.items():
        if isinstance(merged.get(key), dict) and isinstance(value, Mapping | None):
            value = merge_settings(merged[key], value or {})
        merged[key] = value
    return merged


def list_shipped_recipes() -> dict[str, Path]:
    """Return the paths of the recipes that come with the package, by name."""
    package_directory = Path(__file__).parents[1]
    directory = package_directory / "recipes"
    if not directory.is_dir():  # A wheel has the recipes inside the package, and a checkout has them beside it.
        directory = package_directory.parent / "configs"
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


def read_recipe(recipe: str) -> Mapping[str, Any]:
    """Return the settings of a YAML file or of a shipped recipe. The key `base` names a shipped recipe to extend."""
    from hgclr_dist.storage.path import StoragePath  # Importing fsspec would slow down --help.

    shipped_recipes = list_shipped_recipes()
    shipped_names = ", ".join(shipped_recipes)
    path = StoragePath(str(shipped_recipes.get(recipe, recipe)))
    if not path.is_file():
        raise UserError(f"There is no recipe {path}. Pass a YAML file, or one of: {shipped_names}.")
    try:
        settings = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path} must contain sections of settings, such as `train:` with `batch_size: 32` below it.")
    if "base" not in settings:
        return settings
    base = str(settings.pop("base"))
    if base not in shipped_recipes:
        raise UserError(f"{path}: base must be one of {shipped_names}, got {base!r}.")
    return merge_settings(read_recipe(base), settings)
