"""Prompts, in the format that upstream reads."""

import sys
from pathlib import Path

from mindspeed_rl.datasets.indexed_dataset import IndexedDatasetBuilder

folder = Path(sys.argv[1])
for field in ("input_ids", "attention_mask", "labels"):
    name = folder / "data" / f"prompts_packed_{field}_document"
    builder = IndexedDatasetBuilder(f"{name}.bin")
    for number in range(32):
        builder.add_item(list(range(2, 8 + number % 2)))
        builder.end_document()
    builder.finalize(f"{name}.idx")
