"""A config in MindSpeed-RL's format, read into our terms. The built-in engine uses it too."""

from pathlib import Path

from autotune.core.job import Config
from autotune.core.model import ModelShape
from autotune.core.plan import Part
from autotune.launchers.mindspeed_rl.model import read_model
from autotune.launchers.mindspeed_rl.sections import Sections
from autotune.launchers.mindspeed_rl.workload import read_workload
from autotune.launchers.mindspeed_rl.written_plan import read_plan


class Recipe:
    """`shape` stands in for the model's keys. Relative paths start at `folder`."""

    def __init__(
        self, config: Config, shape: ModelShape | None = None, folder: Path = Path()
    ) -> None:
        self.config = config
        self.sections = sections = Sections(config)
        self.folder = folder.absolute()
        self.models = {part: self._model(part, shape) for part in sections.roles}
        self.model = self.models["train"]
        self.model_name = sections.model_name() or (config.path.stem if config.path else "model")
        self.devices = sections.devices("train")
        self.workload = read_workload(sections, config.settings)
        self.plan = read_plan(sections, self.models, self.workload)
        self.parts = sections.tuned_parts
        self.check_memory = sections.generate.flag("auto_parallel_check_memory", True)

    def tokenizer(self, part: Part = "train") -> Path:
        """The Hugging Face folder, which also holds the config that vLLM reads."""
        return self.folder / self.sections.megatron(part).text("tokenizer_name_or_path", "unset")

    def _model(self, part: Part, shape: ModelShape | None) -> ModelShape:
        if shape is None:
            self.sections.require_model(part)
        return read_model(self.sections.megatron(part), shape, self.tokenizer(part))
