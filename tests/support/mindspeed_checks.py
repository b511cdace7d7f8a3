"""Upstream's own start-up and resharding checks, from a checkout, without its NPU imports."""

import ast
import sys
from types import ModuleType, SimpleNamespace
from unittest.mock import Mock

from omegaconf import OmegaConf

from support.mindspeed_jobs import UPSTREAM


def lifted(file, name, names):
    tree = ast.parse((UPSTREAM / file).read_text())
    (function,) = [node for node in ast.walk(tree) if getattr(node, "name", None) == name]
    exec(f"from __future__ import annotations\n{ast.unparse(function)}", names)
    return names[name]


class UpstreamChecks:
    """Use it while `sys.modules` is patched, as it registers a package of upstream's name."""

    def __init__(self):
        self.nodes = 1
        for name in ("mindspeed_rl", "mindspeed_rl.config_cls"):
            sys.modules[name] = ModuleType(name)
            sys.modules[name].__path__ = [str(UPSTREAM / name.replace(".", "/"))]
        sys.modules["mindspeed_rl.utils"] = Mock()
        sys.modules["mindspeed_rl.utils.utils"] = Mock(get_node_nums=lambda: self.nodes)
        names = {}
        for module in ("validate", "mindstudio"):
            exec(f"from mindspeed_rl.config_cls.{module}_config import *", names)
        self._parsers = {
            stage: lifted(f"cli/train_{stage}.py", "parse_training_config", names)
            for stage in ("grpo", "dapo")
        }
        container = "mindspeed_rl/workers/resharding/vllm_weight_container.py"
        self._reshard = lifted(container, "_validate_parallel_config", {})

    def check(self, values, overrides):
        """Raises ValueError as upstream would."""
        config = OmegaConf.create(values)
        for key, value in overrides.items():
            OmegaConf.update(config, key, value)
        parsed = self._parsers[config.megatron_training.stage.removeprefix("ray_")](config)
        actor, generate = parsed["actor_config"], parsed["generate_config"]
        tp, infer_tp = actor.tensor_model_parallel_size, generate.infer_tensor_parallel_size
        container = SimpleNamespace(
            moe_tp_extend_ep=actor.moe_tp_extend_ep,
            _world_size=parsed["rl_config"].actor_resource.num_npus,
            _tp_size=tp,
            _pp_size=actor.pipeline_model_parallel_size,
            _ep_size=actor.expert_model_parallel_size * (tp if actor.moe_tp_extend_ep else 1),
            _infer_tp_size=infer_tp,
            _infer_pp_size=generate.infer_pipeline_parallel_size,
            _infer_ep_size=generate.infer_expert_parallel_size * infer_tp,
        )
        self._reshard(container)
