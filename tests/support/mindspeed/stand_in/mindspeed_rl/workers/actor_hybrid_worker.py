"""A worker with the attributes that autotune's hook relies on, called in upstream's order."""

import os
from types import SimpleNamespace

import numpy as np
import toy


class ActorHybridWorkerBase:
    def initialize(self):
        config = self.megatron_config
        self.sizes = (config.tensor_model_parallel_size, config.pipeline_model_parallel_size)
        iteration, self.weight = toy.load(config.load, *self.sizes)
        self.iteration = 0 if config.finetune else iteration
        llm = toy.LLM(self.generate_config.max_num_seqs)

        def nothing():
            pass

        self.inference_model = SimpleNamespace(
            llm=llm, pad_token_id=toy.PAD, init_cache_engine=nothing, free_cache_engine=nothing
        )
        self.sharding_manager = SimpleNamespace(
            enter_infer_mode=lambda: setattr(llm.llm_engine, "weight", self.weight),
            exit_infer_mode=nothing,
            enter_train_mode=nothing,
            exit_train_mode=nothing,
        )
        self.actor_hybrid = SimpleNamespace(
            train_actor=SimpleNamespace(temperature=0.7), compute_log_prob=self._score
        )
        self.tokenizer = SimpleNamespace(
            tokenize=lambda text: [b % toy.VOCAB for b in text.encode()]
        )
        last = int(os.environ["RANK"]) >= self.world // self.sizes[1] * (self.sizes[1] - 1)
        self.parallel_state = SimpleNamespace(is_pipeline_last_stage=lambda ignore_virtual: last)

    def generate_sequences(self, prompts, index):
        self.sharding_manager.enter_infer_mode()
        self.sync_generate_process(prompts, len(index), index, toy.PAD)
        self.sharding_manager.exit_infer_mode()
        return self.lengths

    def sync_generate_process(self, prompts, count, index, pad):
        limit = self.generate_config.sampling_config["max_tokens"]
        params = toy.SamplingParams(n=count // len(prompts), max_tokens=limit)
        answers = self.inference_model.llm.generate(
            prompts=prompts, sampling_params=params, use_tqdm=False
        )
        tokens = [[*output.token_ids, pad] for answer in answers for output in answer.outputs]
        self.collect_transfer_dock_data({"responses": [t[: t.index(pad)] for t in tokens]}, index)

    def collect_transfer_dock_data(self, output, index):
        self.lengths = [len(response) for response in output["responses"]]

    def update(self):
        self.sharding_manager.enter_train_mode()
        if toy.fault() == "oom":
            raise RuntimeError("NPU out of memory. Tried to allocate 2.00 GiB")
        self.weight += 0.001
        self.sharding_manager.exit_train_mode()

    def _score(self, batch):
        row = batch["input_ids"][0]
        scores = [toy.log_prob(self.weight, row[n], row[n + 1]) for n in range(len(row) - 1)]
        return [np.array([scores]) / self.actor_hybrid.train_actor.temperature], batch
