"""What verl's Ray processes are told, through the runtime environment in its config."""

import os
from collections.abc import Mapping, Sequence

from autotune.config.keys import Keys
from autotune.core.codec import Value
from autotune.launchers.ray.pinning import pinning_env
from autotune.launchers.verl.keys import RAY_ENVIRONMENT

EXTERNAL_MODULES = "VERL_USE_EXTERNAL_MODULES"  # `import verl` imports these too
METRICS_FILE = "VERL_FILE_LOGGER_PATH"
METRICS_HOST = "AUTOTUNE_METRICS_HOST"
RANK_ORDER = "autotune: verl's ranks run on these nodes, in order: "

_EXTENSION = "autotune.launchers.verl.extension"


def runtime_environment(
    keys: Keys, nodes: Sequence[str], variables: Mapping[str, str] | None = None
) -> dict[str, Value]:
    """Overrides that load our extension beside the user's own modules, if it has work to do."""
    # verl makes a group for each of `trainer.nnodes`. Small ones share a real node.
    groups = keys.integer("trainer.nnodes")
    nodes = [node for node in nodes for _ in range(-(-groups // len(nodes)))][:groups]
    if not (variables := {**pinning_env(nodes), **(variables or {})}):
        return {}
    own = keys.text(f"{RAY_ENVIRONMENT}.{EXTERNAL_MODULES}", os.getenv(EXTERNAL_MODULES, ""))
    modules = dict.fromkeys(filter(None, [*own.split(","), _EXTENSION]))
    variables = {**variables, EXTERNAL_MODULES: ",".join(modules)}
    return {f"{RAY_ENVIRONMENT}.{name}": value for name, value in variables.items()}
