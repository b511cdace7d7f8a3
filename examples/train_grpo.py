"""A Hydra training script on the built-in engine, with no lookup code of its own.

python train_grpo.py --config-name quickstart                       # the plan in the YAML
python train_grpo.py --config-name quickstart ++auto_parallel=true  # the stored plan
"""

import hydra
from omegaconf import DictConfig

import autotune


@hydra.main(config_path=".", config_name="quickstart", version_base=None)
def main(config: DictConfig) -> None:
    actor, generate = config.actor_config, config.generate_config
    print(
        f"training TP {actor.tensor_model_parallel_size},",
        f"PP {actor.pipeline_model_parallel_size}, micro-batch {actor.micro_batch_size};",
        f"rollout TP {generate.infer_tensor_parallel_size}",
    )
    for number, step in enumerate(autotune.measure(config, steps=3), 1):
        print(f"step {number}: {step['seconds']:.2f} s, {step['tokens_per_second']:,.0f} tokens/s")


if __name__ == "__main__":
    main()
