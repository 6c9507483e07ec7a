import pytest

from autotune import AutotuneError
from autotune.checkpoints.catalog import catalog_entry, describe_catalog
from autotune.engine.shapes import Shapes
from autotune.families.config import make_spec, read_config
from autotune.model.kernels import kernels_for
from tests.support import family

# As transformers counts them, with bfloat16 KiB of KV cache per token.
KNOWN = {
    "gemma-2-2b": (2_614_341_888, 104),
    "gemma-3-1b": (999_885_952, 26),
    "gemma-3-27b": (27_009_346_304, 496),
    "gpt-oss-20b": (20_914_757_184, 48),
    "llama-3-70b": (70_553_706_496, 320),
    "llama-3.1-8b": (8_030_261_248, 128),
    "llama-3.2-1b": (1_235_814_400, 32),
    "mistral-7b": (7_241_732_096, 128),
    "mixtral-8x7b": (46_702_792_704, 128),
    "phi-3-mini-128k": (3_821_079_552, 384),
    "qwen2.5-0.5b": (494_032_768, 12),
    "qwen3-0.6b": (596_049_920, 112),
    "qwen3-30b-a3b": (30_532_122_624, 96),
    "qwen3-8b": (8_190_735_360, 144),
    "smollm2-135m": (134_515_008, 22.5),
}


def spec_of(name):
    return make_spec(catalog_entry(name)[1])


def kv_bytes(spec, context, batch=1):
    return Shapes(spec, kernels_for("cpu", spec.storage.shards), batch, context).kv_bytes


def test_the_catalog_has_the_published_sizes():
    found = {e["name"]: (e["parameter_count"], kv_bytes(spec_of(e["name"]), 16) / 2**14) for e in describe_catalog()}
    assert found == KNOWN


def test_sliding_layers_hold_only_their_window():
    one, two = (kv_bytes(spec_of("gemma-3-1b"), 8192, batch) for batch in (1, 2))
    assert two - one == (22 * (512 + 16) + 4 * 8192) * 1024
    assert "vision tower" in catalog_entry("gemma-3-27b")[1].notes[0]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"model_type": "olmo4"}, r"'olmo4', which is not supported; the nearest family is olmo\d.*autotune\.tune"),
        ({"model_type": ["llama"]}, "not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "generate text"),
        ({"num_hidden_layers": 10**6}, "num_hidden_layers must be a whole number from 1 to 1024"),
        ({"hidden_size": "64"}, "hidden_size must be a whole number"),
        ({"hidden_size": None}, "hidden_size must be a whole number"),
        ({"hidden_size": 66}, "does not make 4 heads"),
        ({"vocab_size": 10**12}, "vocab_size"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"head_dim": 7}, "do not pair up"),
        ({"hidden_act": "xielu"}, "hidden_act"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"tie_word_embeddings": "no"}, "true or false"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic' is not supported"),
        ({"rope_scaling": {"factor": 2}}, "rope_type"),
        ({"rope_scaling": {"type": "llama3", "factor": 2}}, "low_freq_factor"),
        ({"rope_scaling": "yarn"}, "must be an object"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["full_attention", "conv"]}, "'conv'"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"autotune_export_version": 2}, "newer autotune"),
    ],
)
def test_a_config_that_cannot_be_computed_faithfully_is_refused(change, said):
    with pytest.raises(AutotuneError, match=said):
        read_config(family("llama")["config"] | change, "config.json")


@pytest.mark.parametrize("method", ["bitsandbytes", "hqq"])
def test_a_format_that_cannot_be_read_is_sized_only_as_the_user_says(method):
    config = read_config(family("llama")["config"] | {"quantization_config": {"quant_method": method}}, "x")
    with pytest.raises(AutotuneError, match=method.upper()):
        make_spec(config)
    assert (make_spec(config, "BF16").storage.dtype, make_spec(config, weights="int4").storage.weights) == (
        "bfloat16",
        "int4",
    )


def test_a_split_that_cannot_work_names_those_that_can():
    with pytest.raises(AutotuneError, match="use 1, 3 or auto"):
        spec_of("smollm2-135m").split(2)
    sixteen = spec_of("llama-3-70b").split(16)
    assert kv_bytes(sixteen, 16) == kv_bytes(sixteen.split(8), 16)
