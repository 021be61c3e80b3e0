"""Checkpoints in other libraries' formats, and forward passes written from each format's rules."""

import json
import math

import numpy as np
import torch
from safetensors.torch import save_file
from torch.nn import functional


def perturbed(net):
    """A copy of the state in which no gain is 1, no bias 0 and no statistic trivial."""
    generator = torch.Generator().manual_seed(1)
    return {
        key: tensor + 0.05 * torch.rand(tensor.shape, generator=generator)
        if tensor.ndim == 1
        else tensor.clone()
        for key, tensor in net.state_dict().items()
    }


def write_transformers_folder(folder, model_type="vit", *, as_bin=False, **settings):
    """Write a two-block model with random weights. Returns its config and its tensors."""
    dino = model_type == "dinov2"
    config = {"model_type": model_type, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config |= {"patch_size": 4, "image_size": 16, "layer_norm_eps": 0.05}
    config |= ({"mlp_ratio": 3} if dino else {"intermediate_size": 48}) | settings
    shapes = {"embeddings.cls_token": (1, 1, 16), "embeddings.position_embeddings": (1, 17, 16)}
    layers = {"embeddings.patch_embeddings.projection": (16, 3, 4, 4), "layernorm": (16,)}
    for block in ("encoder.layer.0", "encoder.layer.1"):
        norm1, norm2, fc1, fc2 = _block_parts(block, dino)
        layers |= {norm1: (16,), norm2: (16,), fc1: (48, 16), fc2: (16, 48)}
        for part in ("attention.query", "attention.key", "attention.value", "output.dense"):
            layers[f"{block}.attention.{part}"] = (16, 16)
        if dino:
            shapes |= {f"{block}.layer_scale{i}.lambda1": (16,) for i in (1, 2)}
    shapes |= {"embeddings.mask_token": (1, 16)} if dino else {"pooler.dense.weight": (16, 16)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    generator = torch.Generator().manual_seed(0)
    tensors = {key: 0.4 * torch.randn(shape, generator=generator) for key, shape in shapes.items()}

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    statistics = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}
    (folder / "preprocessor_config.json").write_text(json.dumps(statistics))
    saved = {f"{model_type}.{key}": tensor for key, tensor in tensors.items()}
    saved["classifier.weight"] = torch.zeros(5, 16)
    if as_bin:
        torch.save(saved, folder / "pytorch_model.bin")
    else:
        save_file(saved, folder / "model.safetensors")
    return config, tensors


def _block_parts(block, dino):
    parts = ("layernorm_before", "layernorm_after", "intermediate.dense", "output.dense")
    return [f"{block}.{part}" for part in (("norm1", "norm2", "mlp.fc1", "mlp.fc2") if dino else parts)]


def transformers_features(config, tensors, images):
    def layer(name):
        return tensors[f"{name}.weight"], tensors[f"{name}.bias"]

    def norm(x, name):
        return functional.layer_norm(x, x.shape[-1:], *layer(name), config["layer_norm_eps"])

    x = functional.conv2d(
        images, *layer("embeddings.patch_embeddings.projection"), stride=config["patch_size"]
    )
    x = torch.cat([tensors["embeddings.cls_token"].expand(len(x), 1, -1), x.flatten(2).mT], 1)
    x = x + tensors["embeddings.position_embeddings"]
    for block in ("encoder.layer.0", "encoder.layer.1"):
        norm1, norm2, fc1, fc2 = _block_parts(block, config["model_type"] == "dinov2")
        q, k, v = (
            functional.linear(norm(x, norm1), *layer(f"{block}.attention.attention.{part}"))
            .unflatten(2, (config["num_attention_heads"], -1))
            .transpose(1, 2)
            for part in ("query", "key", "value")
        )
        mixed = ((q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v).transpose(1, 2).flatten(2)
        attended = functional.linear(mixed, *layer(f"{block}.attention.output.dense"))
        x = x + attended * tensors.get(f"{block}.layer_scale1.lambda1", 1)
        hidden = functional.gelu(functional.linear(norm(x, norm2), *layer(fc1)))
        x = x + functional.linear(hidden, *layer(fc2)) * tensors.get(f"{block}.layer_scale2.lambda1", 1)
    return norm(x, "layernorm")[:, 0]


def flax_vit_arrays(width=32, depth=5, heads=2, hidden=64, patch=8, tokens=17):
    """The arrays of one of Google's `.npz` files. The defaults are the shape of tiny-vit at 32 px."""
    split = (heads, width // heads)
    shapes = {"cls": (1, 1, width), "Transformer/posembed_input/pos_embedding": (1, tokens, width)}
    dense = {"embedding": ((patch, patch, 3), (width,)), "head": ((width,), (7,))}
    norms = ["Transformer/encoder_norm"]
    for block in (f"Transformer/encoderblock_{i}" for i in range(depth)):
        attention = f"{block}/MultiHeadDotProductAttention_1"
        dense |= {f"{attention}/{part}": ((width,), split) for part in ("query", "key", "value")}
        dense[f"{attention}/out"] = (split, (width,))
        dense[f"{block}/MlpBlock_3/Dense_0"] = ((width,), (hidden,))
        dense[f"{block}/MlpBlock_3/Dense_1"] = ((hidden,), (width,))
        norms += [f"{block}/LayerNorm_0", f"{block}/LayerNorm_2"]
    for name, (inputs, outputs) in dense.items():
        shapes |= {f"{name}/kernel": inputs + outputs, f"{name}/bias": outputs}
    shapes |= {f"{name}/{leaf}": (width,) for name in norms for leaf in ("scale", "bias")}
    random = np.random.default_rng(0)
    return {key: 0.3 * random.standard_normal(shape, np.float32) for key, shape in shapes.items()}


def haiku_resnet18(width=64):
    """Random `(params, state)` trees, named as Haiku names a ResNet of two-convolution blocks."""
    random = np.random.default_rng(0)
    params, state = {"projector/linear": {"w": np.ones((4, 4), "f4")}}, {}

    def add(conv, norm, size, inputs, outputs):
        kernel = random.standard_normal((size, size, inputs, outputs), np.float32)
        scale, offset, mean, variance, hidden = random.uniform(0.5, 1.5, (5, 1, 1, 1, outputs)).astype("f4")
        params[f"res_net/~/{conv}"] = {"w": kernel / (size * inputs**0.5)}
        params[f"res_net/~/{norm}"] = {"scale": scale, "offset": offset - 1}
        for name, average in (("mean_ema", mean - 1), ("var_ema", variance)):
            state[f"res_net/~/{norm}/~/{name}"] = {
                "average": average,
                "hidden": hidden,
                "counter": np.int32(9),
            }

    add("initial_conv", "initial_batchnorm", 7, 3, width)
    inputs = width
    for group in range(4):
        for block in (f"block_group_{group}/~/block_{i}/~" for i in range(2)):
            outputs = width << group
            add(f"{block}/conv_0", f"{block}/batchnorm_0", 3, inputs, outputs)
            add(f"{block}/conv_1", f"{block}/batchnorm_1", 3, outputs, outputs)
            if inputs != outputs:
                add(f"{block}/shortcut_conv", f"{block}/shortcut_batchnorm", 1, inputs, outputs)
            inputs = outputs
    return params, state


def haiku_features(params, state, images):
    def same(x, size, stride, fill=0.0):
        total = max((math.ceil(x.shape[-1] / stride) - 1) * stride + size - x.shape[-1], 0)
        return functional.pad(x, (total // 2, total - total // 2) * 2, value=fill)

    def unit(x, conv, norm, stride):
        kernel, norm = torch.from_numpy(params[f"res_net/~/{conv}"]["w"]), f"res_net/~/{norm}"
        x = functional.conv2d(same(x, len(kernel), stride), kernel.permute(3, 2, 0, 1), stride=stride)
        mean, variance = (state[f"{norm}/~/{name}"]["average"] for name in ("mean_ema", "var_ema"))
        normal = (x.permute(0, 2, 3, 1).numpy() - mean) / np.sqrt(variance + 1e-5)
        return torch.from_numpy(normal * params[norm]["scale"] + params[norm]["offset"]).permute(0, 3, 1, 2)

    x = unit(images, "initial_conv", "initial_batchnorm", 2).relu()
    x = functional.max_pool2d(same(x, 3, 2, -math.inf), 3, 2)
    for block in (f"block_group_{group}/~/block_{i}/~" for group in range(4) for i in range(2)):
        shrinks = f"res_net/~/{block}/shortcut_conv" in params
        shortcut = unit(x, f"{block}/shortcut_conv", f"{block}/shortcut_batchnorm", 2) if shrinks else x
        x = unit(x, f"{block}/conv_0", f"{block}/batchnorm_0", 2 if shrinks else 1).relu()
        x = (unit(x, f"{block}/conv_1", f"{block}/batchnorm_1", 1) + shortcut).relu()
    return x.mean((2, 3))
