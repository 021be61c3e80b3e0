"""Tiny CLIP and SigLIP models in open_clip's format, and runs that the methods' authors' code repeated."""

import json
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from torch.optim.optimizer import register_optimizer_step_post_hook

from support.agreement import IMAGES
from support.runs import held_out_inputs, write

CONFIGS = {
    # OpenAI's code gives each head 64 values, and each text 77 tokens.
    "clip": {
        "embed_dim": 12,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 16, "layers": 5, "width": 64, "patch_size": 8},
        "text_cfg": {"context_length": 77, "width": 64, "heads": 1, "layers": 2},
    },
    "siglip": {
        "embed_dim": 96,
        "init_logit_bias": -10,
        "vision_cfg": {
            "image_size": 160,
            "timm_model_name": "test_vit3",
            "timm_pool": "map",
            "timm_proj": "none",
        },
        "text_cfg": {
            "context_length": 8,
            "vocab_size": 32,
            "hf_tokenizer_name": "nobody/nothing",
            "tokenizer_kwargs": {"clean": "canonicalize"},
            "width": 16,
            "heads": 2,
            "layers": 2,
            "no_causal_mask": True,
            "proj_bias": True,
            "pool_type": "last",
            "norm_kwargs": {"eps": 1e-6},
        },
    },
}
WORDS = [
    "</s>",
    "<unk>",
    "a",
    "good",
    "photo",
    "of",
    "digit",
    "zero",
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
]


def write_open_clip_folder(folder, kind):
    """Gives open_clip's own model. Its weights are drawn here, to be the same in every version."""
    import open_clip
    from tokenizers import Tokenizer, models, pre_tokenizers

    model = (open_clip.CLIP if kind == "clip" else open_clip.CustomTextCLIP)(**CONFIGS[kind])
    generator = torch.Generator().manual_seed(0)
    for name, parameter in sorted(model.named_parameters()):
        spread = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.2
        parameter.data = spread * torch.randn(parameter.shape, generator=generator)
        parameter.data += 1 if parameter.ndim == 1 and name.endswith("weight") else 0
    model.logit_scale.data.fill_(2.5)
    write(folder / "open_clip_config.json", json.dumps({"model_cfg": CONFIGS[kind]}))
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    if kind == "siglip":
        tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer.save(str(folder / "tokenizer.json"))
        write(folder / "tokenizer_config.json", '{"tokenizer_class": "PreTrainedTokenizerFast"}')
        write(folder / "special_tokens_map.json", '{"pad_token": "</s>", "eos_token": "</s>"}')
    return model.eval()


# 16 images a task make batches of 6, 6 and 4.
STREAM = f"""{IMAGES}
backbone = "tiny-clip"
recipe = {{ epochs = 3, batch_size = 6 }}
"""
_RAPF = {"lr": 0.02, "milestones": (1, 2), "samples": 10, "pair_distance": 0.4}
_MAGMAX = {"lr": 1e-3, "templates": ("a photo of a {}.", "a blurry photo of the {}.")}
CASES = {
    "rapf": ("rapf", _RAPF),
    "rapf-shrunk": ("rapf", _RAPF | {"shrink": True, "replayed_classes": 5, "fusion_offset": 0.7}),
    "magmax": ("magmax", _MAGMAX | {"warmup_steps": 4}),
    "magmax-short-task": ("magmax", _MAGMAX | {"warmup_steps": 12}),
    "mg-clip": ("mg-clip", {"lr": 0.02, "rank": 4, "cosine_batch_size": 5, "cosine_lr": 0.02}),
}


def start(case, lab, folder):
    method, settings = CASES[case]
    write(lab.benchmark, STREAM)
    # This network is large enough for `auto` to choose bfloat16 on a CPU that has it.
    return lab.start(method, backbone=str(folder), precision="fp32", **settings)


def steps_of(train):
    """The loss and the gradient's norm at every step of any optimiser while `train` runs."""
    losses, norms, backward = [], [], torch.Tensor.backward

    def record_norm(optimizer, *_):
        trained = [each for group in optimizer.param_groups for each in group["params"]]
        norms.append(
            float(torch.cat([each.grad.flatten() for each in trained if each.grad is not None]).norm())
        )

    with (
        patch.object(torch.Tensor, "backward", lambda loss: losses.append(loss.item()) or backward(loss)),
        register_optimizer_step_post_hook(record_norm),
    ):
        train()
    return {"losses": losses, "gradient_norms": norms}


def trace(run):
    steps = steps_of(lambda: [run.learn(index) for index in range(len(run.lessons))])
    with torch.no_grad():
        return steps | {"logits": run.method.eval()(held_out_inputs(run)).tolist()}
