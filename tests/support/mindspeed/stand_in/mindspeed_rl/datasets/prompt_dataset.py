import numpy as np


def _build_index_mappings(data_prefix, num_samples):
    file = f"{data_prefix}_train_indexmap_{num_samples}ns.npy"
    np.save(file, np.arange(num_samples))
    return np.load(file, mmap_mode="r+")


class PromptDataset:
    def __init__(self, data_prefix, num_samples):
        self._order = _build_index_mappings(data_prefix=data_prefix, num_samples=num_samples)

    def __getitem__(self, index):
        tokens = np.arange(2, 8 + self._order[index] % 2)
        return {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
