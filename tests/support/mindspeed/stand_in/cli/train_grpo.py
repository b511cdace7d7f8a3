"""A small trainer that keeps MindSpeed-RL's contract: its config, placement, log and saving."""

import sys
import time
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import hydra
import ray
import toy
import yaml
from mindspeed_rl.datasets.prompt_dataset import PromptDataset
from mindspeed_rl.workers.actor_hybrid_worker import ActorHybridWorkerBase
from omegaconf import OmegaConf
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy


@ray.remote(resources={"NPU": 0.7})
class IntegratedWorker(ActorHybridWorkerBase):
    def start(self, megatron, rl, generate):
        self.megatron_config, self.generate_config = megatron, generate
        self.world = rl.actor_resource["num_npus"]
        ActorHybridWorkerBase.initialize(self)
        toy.note(load=megatron.load, weight=self.weight, iteration=self.iteration)
        reference = getattr(rl, "integrated_mode_config", {}).get("ref_model_load_path")
        toy.note(reference=toy.load(reference or megatron.load, *self.sizes)[1])
        toy.note(sizes=self.sizes, max_num_seqs=generate.max_num_seqs)
        return self.iteration

    def save(self, iteration):
        toy.save(self.megatron_config.save, iteration, *self.sizes, self.weight)


def start_worker(rank):
    group = ray.util.placement_group([{"NPU": 1, "CPU": 1}], strategy="STRICT_PACK")
    ray.get(group.ready())
    return IntegratedWorker.options(
        scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0),
        runtime_env={"env_vars": {"RANK": str(rank)}},
    ).remote()


@ray.remote
def train(config):
    sections = [config[name] for name in ("megatron_training", "rl_config", "generate_config")]
    sections[0] = {"context_parallel_size": 1} | sections[0] | config["actor_config"]
    for key in (key for section in sections for key in section if key.startswith("auto_")):
        raise ValueError(f"The key: {key} is missing, causing the setup to fail.")
    megatron, rl, generate = (SimpleNamespace(**section) for section in sections)
    workers = [start_worker(rank) for rank in range(rl.actor_resource["num_npus"])]
    first, *_ = ray.get([worker.start.remote(megatron, rl, generate) for worker in workers])
    size, samples = megatron.global_batch_size, rl.n_samples_per_prompt
    dataset = PromptDataset(megatron.data_path, megatron.train_iters * size)
    share = size // len(workers)

    for iteration in range(first + 1, megatron.train_iters + 1):
        prompts = [dataset[(iteration - 1) * size + n]["input_ids"] for n in range(size)]
        started = time.monotonic()
        calls = [
            worker.generate_sequences.remote(
                prompts[rank * share : (rank + 1) * share],
                list(range(rank * share * samples, (rank + 1) * share * samples)),
            )
            for rank, worker in enumerate(workers)
        ]
        lengths = [length for part in ray.get(calls) for length in part]
        generated = time.monotonic()
        ray.get([worker.update.remote() for worker in workers])
        metrics = {
            "timing/all": time.monotonic() - started,
            "timing/update": time.monotonic() - generated,
            "timing/rollout": generated - started,
            "timing/reference_model": 0.001,
            "timing/resharding_to_infer": 0.001,
            "response_length/mean": fmean(lengths),
            "prompt_length/mean": fmean(map(len, prompts)),
        }
        values = " | ".join(f"{key} : {value:.4f}" for key, value in metrics.items())
        line = f"INFO - [now] iteration: {iteration} / {megatron.train_iters} | {values} "
        print(line, file=sys.stderr, flush=True)
        if iteration % megatron.save_interval == 0 or iteration == megatron.train_iters:
            ray.get(workers[0].save.remote(iteration))


@hydra.main(config_path="../configs", version_base=None)
def main(config):
    file = Path(__file__).absolute().parents[1] / config.rl_config.runtime_env_path
    ray.init(runtime_env=yaml.safe_load(file.read_text()))
    ray.get(train.remote(OmegaConf.to_container(config)))


if __name__ == "__main__":
    main()
