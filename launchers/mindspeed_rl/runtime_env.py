"""Ray's runtime environment: the user's own, with our worker hook added."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from autotune.config.files import read_text
from autotune.core.errors import InputError
from autotune.launchers.mindspeed_rl.checkout import Checkout
from autotune.launchers.mindspeed_rl.hook import USER_HOOK, set_up_worker
from autotune.launchers.mindspeed_rl.recipe import Recipe

KEY = "rl_config.runtime_env_path"
_SETUP_HOOK = "worker_process_setup_hook"


def runtime_env_file(recipe: Recipe, checkout: Checkout) -> Path:
    return checkout.root / recipe.sections.top.text(KEY, "configs/envs/runtime_env.yaml")


def read_runtime_env(recipe: Recipe, checkout: Checkout) -> dict[str, Any]:
    """With PyYAML, as upstream reads it: `${...}` in it is Ray's to expand."""
    file = runtime_env_file(recipe, checkout)
    try:
        values = yaml.safe_load(read_text(file))
    except yaml.YAMLError as error:
        raise InputError(f"{file}: not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(values, dict) or not isinstance(values.get("env_vars"), dict):
        raise InputError(f"{file} has no env_vars section, which MindSpeed-RL needs; add one")
    return values


def with_hook(recipe: Recipe, checkout: Checkout, variables: Mapping[str, str]) -> str:
    """The text of a runtime environment file. Ray takes one hook, so ours calls the user's."""
    values = read_runtime_env(recipe, checkout)
    ours = f"{set_up_worker.__module__}.{set_up_worker.__name__}"
    if (theirs := values.get(_SETUP_HOOK)) and theirs != ours:
        values["env_vars"][USER_HOOK] = theirs
    values["env_vars"] |= variables
    return yaml.safe_dump(values | {_SETUP_HOOK: ours})
