"""A tokenizer and prompts, in the formats that upstream reads."""

import sys
from pathlib import Path

import toy
from mindspeed_rl.datasets.indexed_dataset import IndexedDatasetBuilder
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

folder = Path(sys.argv[1])
words = ["<eos>", "<pad>", *" abcdefghijklmnopqrstuvwxyz0123456789.,?'"]
words += [f"<{number}>" for number in range(len(words), toy.VOCAB)]
letters = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, unk_token=" "))
letters.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
letters.decoder = decoders.Fuse()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<eos>", pad_token="<pad>")
tokenizer.save_pretrained(folder / "published")

for field in ("input_ids", "attention_mask", "labels"):
    name = folder / "data" / f"prompts_packed_{field}_document"
    builder = IndexedDatasetBuilder(f"{name}.bin")
    for number in range(32):
        builder.add_item(list(range(2, 8 + number % 2)))
        builder.end_document()
    builder.finalize(f"{name}.idx")
