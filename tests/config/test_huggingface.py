import json

import pytest

from autotune.config.huggingface import read_shape, weight_files
from autotune.core.errors import InputError
from autotune.core.model import Experts

SIZES = {
    "num_hidden_layers": 3,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 100,
}


@pytest.mark.parametrize(
    ("family", "extra"),
    [
        ("llama", {}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 32}),
        ("qwen3_moe", {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48}),
    ],
)
def test_a_config_that_transformers_saved_gives_its_shape(family, extra, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, rope_theta=5e5, **SIZES, **extra)
    config.save_pretrained(tmp_path)
    shape = read_shape(str(tmp_path))
    assert (shape.family, shape.layers, shape.kv_heads, shape.rope_theta) == (family, 3, 2, 5e5)
    assert shape.head_dim == extra.get("head_dim", 16)
    assert shape.tied_embeddings == (family == "qwen2")
    assert shape.experts == (Experts(8, 2, 48) if family == "qwen3_moe" else None)


def test_other_families_are_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SIZES | {"model_type": "qwen2_5_vl"}))
    with pytest.raises(InputError, match="qwen2_5_vl"):
        read_shape(str(tmp_path))


def test_a_missing_folder_is_not_looked_for_on_the_hub(tmp_path):
    for read in (read_shape, weight_files):
        with pytest.raises(InputError, match="does not exist"):
            read(str(tmp_path / "absent"))
