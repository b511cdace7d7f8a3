"""Lets the real MindSpeed-RL run on CPUs, by standing in for the packages below its workers.

Its script, config classes, launcher, datasets, trainer loop, transfer dock, workers, training
engine, vLLM wrapper and logger all run as they are.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from unittest.mock import MagicMock

STOOD_IN = (
    "acl", "megatron", "mindspeed", "mindspeed_llm", "torch_npu", "vllm", "vllm_ascend",
    "mindspeed_rl.models.rollout.vllm_adapter",
    "mindspeed_rl.workers.resharding.megatron_off_loader",
    "mindspeed_rl.workers.resharding.vllm_weight_container",
    # Slow to import in every worker, or not installed here.
    "PIL", "av", "codetiming", "datasets", "mathruler", "qwen_vl_utils", "tensordict",
    "torch.utils.tensorboard", "torchvision", "transformers", "zmq",
    "mindspeed_rl.utils.math_eval_toolkit",
)  # fmt: skip


class Anything(MagicMock):
    """Ray pickles an actor's methods together with the globals that they use."""

    def __reduce_ex__(self, protocol):
        return Anything, ()


class StandIn(ModuleType):
    def __reduce__(self):
        return import_module, (self.__name__,)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        parts = import_module("npu_parts").PARTS
        return parts.get(f"{self.__name__}.{name}") or Anything(name=name)

    def __setattr__(self, name, value):
        """Importing a submodule must not hide a part of the same name."""
        if f"{self.__name__}.{name}" not in import_module("npu_parts").PARTS:
            super().__setattr__(name, value)


class Finder:
    active = False

    def find_spec(self, name, *_):
        if name == "mindspeed_rl" and not self.active:
            # Torch must first see for itself that the stood-in packages are absent.
            import_module("npu_parts")
            self.active = True
        wanted = any(name == root or name.startswith(f"{root}.") for root in STOOD_IN)
        return ModuleSpec(name, self, is_package=True) if wanted and self.active else None

    def create_module(self, spec):
        return StandIn(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, Finder())
