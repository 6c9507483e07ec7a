"""Write tests/data/formats with each format's own library: python -m tests.data.make_formats [CASE ...]

It needs torch, transformers, compressed-tensors and nvidia-modelopt, and autoawq and auto-gptq without their
dependencies. A library packs a family's last layer and decodes it again, and transformers gives the logits of that.
"""

import functools
import importlib.util
import json
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.data.make_families import greedy_logits
from tests.support import DATA, FORMAT_PROMPT, edit_json, write_checkpoint

LAST, FIRST = "model.layers.1.", "model.layers.0"


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def linears(model):
    return {n: m for n, m in model.named_modules() if isinstance(m, torch.nn.Linear) and n.startswith(LAST)}


def module_of(name):
    """Without its package's `__init__`, which needs an older transformers."""
    words = name.split(".")
    root = (
        Path(importlib.util.find_spec(words[0]).submodule_search_locations[0]) if words[0] not in sys.modules else None
    )
    for count in range(1, len(words)) if root else ():
        sys.modules[".".join(words[:count])] = package = types.ModuleType(".".join(words[:count]))
        package.__path__ = [str(root.joinpath(*words[1:count]))]
    return importlib.import_module(name)


def ranges(weight, group, bits):
    """Scales and zeros, by group. The scales have so few bits that decoding in float16 is exact."""
    groups = weight.reshape(len(weight), -1, group)
    scales = ((groups.amax(-1) - groups.amin(-1)) / (2**bits - 2) * 1.3).to(torch.float8_e5m2).float()
    return scales, (-groups.amin(-1) / scales).round() + 1


def awq(folder):
    gemm, model, stored = module_of("awq.modules.linear.gemm"), load(folder), {}
    for name, linear in linears(model).items():
        scales, zeros = ranges(linear.weight, 32, 4)
        packed = gemm.WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        stored |= packed.state_dict(prefix=f"{name}.")
        linear.weight.data = gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 32).T.float()
    stated = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
    return {"config.json": {"quantization_config": stated | {"modules_to_not_convert": [FIRST]}}}, stored, model


def gptq(bits, group, reordered, folder):
    module, model, stored = module_of("auto_gptq.nn_modules.qlinear.qlinear_cuda"), load(folder), {}
    for name, linear in linears(model).items():
        inputs, size = linear.in_features, linear.in_features if group < 0 else group
        order = torch.randperm(inputs) if reordered else torch.arange(inputs)
        packed = module.QuantLinear(bits, group, inputs, linear.out_features, False)
        packed.pack(linear, *ranges(linear.weight[:, order], size, bits), (order.argsort() // size).int())
        linear.weight.data = packed(torch.eye(inputs)).T.float()
        packed.scales = packed.scales.half()
        stored |= packed.state_dict(prefix=f"{name}.")
    stated = {"bits": bits, "group_size": group, "desc_act": reordered, "sym": False}
    return {"quantize_config.json": stated | {"dynamic": {r"-:.*layers\.0\..*": {}}}}, stored, model


def compressed(preset, changes, folder):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.compressors.nvfp4 import base, helpers
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    base.unpack_fp4_from_uint8 = functools.partial(helpers.unpack_fp4_from_uint8, dtype=torch.float32)  # Not bfloat16.
    model, scheme = load(folder), quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = quantization.QuantizationArgs(**scheme.weights.model_dump(exclude={"zp_dtype"}) | changes)
    config = quantization.QuantizationConfig(config_groups={"0": scheme}, ignore=["lm_head", r"re:.*layers\.0\."])
    quantization.apply_quantization_config(model, config)
    for linear in linears(model).values():
        rows, columns = (*linear.weight_scale.shape, 1)[:2]
        blocks, factor = linear.weight.reshape(rows, -1, columns, linear.in_features // columns), None
        if hasattr(linear, "weight_global_scale"):
            linear.weight_global_scale.data = factor = generate_gparam(blocks.min(), blocks.max())
        scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, factor)
        linear.weight_scale.copy_(scales.reshape(linear.weight_scale.shape))
        if hasattr(linear, "weight_zero_point"):
            linear.weight_zero_point.copy_(zeros.reshape(linear.weight_scale.shape))
        for name in ("input_scale", "input_global_scale"):
            getattr(linear, name, torch.ones(1)).fill_(1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    stored = {name: each.clone() for name, each in model.state_dict().items() if name.startswith(LAST)}
    compressor.update_config(folder)
    stated = json.loads((folder / "config.json").read_text())["quantization_config"]
    compressor.decompress_model(model)
    plain = load(write_checkpoint(folder))  # Its activations are not rounded.
    for name, linear in linears(plain).items():
        linear.weight.data = model.get_submodule(name).weight.float()
    return {"config.json": {"quantization_config": stated}}, stored, plain


def modelopt(algorithm, folder):
    vars(torch.jit).setdefault("script", lambda function: function)  # It is gone from the newest torch.
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    model, stored = load(folder), {}
    for name, linear in linears(model).items():
        if algorithm == "NVFP4":
            codes, scales, factor = NVFP4QTensor.quantize(linear.weight, 16)
            linear.weight.data = codes.dequantize(scale=scales, double_scale=factor, block_sizes={-1: 16})
            stored[f"{name}.weight_scale_2"] = factor
        else:
            codes, scales = FP8QTensor.quantize(linear.weight)
            linear.weight.data = codes.dequantize(scale=scales)
        stored |= {f"{name}.weight": codes._quantized_data, f"{name}.weight_scale": scales}
        stored[f"{name}.input_scale"] = torch.tensor(1.0)
    stated = {"quant_algo": algorithm, "kv_cache_quant_algo": None, "exclude_modules": [f"{FIRST}*", "lm_head"]}
    return {"hf_quant_config.json": {"producer": {"name": "modelopt"}, "quantization": stated}}, stored, model


def fp8_blocks(folder):
    """DeepSeek's layout, in which a last block may be short. transformers takes only whole ones, so it is padded."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    stored, tensors = {}, load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.startswith(LAST) and "proj" in name]:
        rows, columns = tensors[name].shape
        codes = torch.nn.functional.pad(tensors[name] * 300, (0, -columns % 32, 0, -rows % 32)).to(torch.float8_e4m3fn)
        scales = (0.5 + torch.rand(len(codes) // 32, codes.shape[1] // 32)) / 300
        stored |= {name: codes[:rows, :columns], f"{name}_scale_inv": scales}
        decoded = Fp8Dequantize(None)._dequantize_one(codes, scales, output_dtype=torch.float32)
        tensors[name] = decoded[:rows, :columns].contiguous()
    save_file(tensors, folder / "model.safetensors")
    stated = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 32], "modules_to_not_convert": [FIRST]}
    return {"config.json": {"quantization_config": stated}}, stored, load(folder)


def mxfp4(folder):
    """Random codes in gpt-oss's layout, which transformers expands on a CPU."""
    stored, tensors = {}, load_file(folder / "model.safetensors")
    for name in (f"model.layers.{n}.mlp.experts.{name}_proj" for n in (0, 1) for name in ("gate_up", "down")):
        experts, columns, rows = tensors.pop(name).shape
        stored[f"{name}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        stored[f"{name}_scales"] = torch.randint(121, 125, (experts, rows, columns // 32), dtype=torch.uint8)
    stated = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    edit_json(folder / "config.json", quantization_config=stated | {"dequantize": True})
    save_file(tensors | stored, folder / "model.safetensors")
    return {"config.json": {"quantization_config": stated}}, stored, load(folder)


CASES = {
    "fp8_blocks": ("deepseek_v3", fp8_blocks),
    "mxfp4": ("gpt_oss", mxfp4),
    "awq": ("llama", awq),
    "gptq_reordered": ("llama", functools.partial(gptq, 4, 16, True)),
    "gptq_8_bits": ("llama", functools.partial(gptq, 8, -1, False)),
    "modelopt_fp8": ("llama", functools.partial(modelopt, "FP8")),
    "modelopt_nvfp4": ("llama", functools.partial(modelopt, "NVFP4")),
    "compressed_fp8_tensor": ("llama", functools.partial(compressed, "FP8", {})),
    "compressed_fp8_channel": ("llama", functools.partial(compressed, "FP8_DYNAMIC", {})),
    "compressed_fp8_blocks": ("llama", functools.partial(compressed, "FP8_BLOCK", {"block_structure": [32, 32]})),
    "compressed_int8": ("llama", functools.partial(compressed, "W8A8", {})),
    "compressed_int8_packed": (
        "llama",
        functools.partial(compressed, "W8A16", {"group_size": 32, "strategy": "group"}),
    ),
    "compressed_int4": ("llama", functools.partial(compressed, "W4A16", {"group_size": 32})),
    "compressed_int4_zeros": ("llama", functools.partial(compressed, "W4A16_ASYM", {"group_size": 16})),
    "compressed_nvfp4": ("llama", functools.partial(compressed, "NVFP4", {})),
    "compressed_mxfp4": ("llama", functools.partial(compressed, "MXFP4", {})),
}


def make(name):
    family, quantize = CASES[name]
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        files, stored, model = quantize(write_checkpoint(Path(scratch), family))
    logits = greedy_logits(model.eval(), [FORMAT_PROMPT])[0]
    tensors = {key: each.contiguous() for key, each in stored.items()} | {"logits": torch.from_numpy(np.array(logits))}
    case = json.dumps({"family": family, "files": files})
    save_file(tensors, DATA / "formats" / f"{name}.safetensors", {"case": case})


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for each in sys.argv[1:] or CASES:
        make(each)
