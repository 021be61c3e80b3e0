"""Compiling ViT-B/16 block by block, as clbench does, beside compiling it whole."""

import os
from argparse import Namespace
from functools import partial
from pathlib import Path
from statistics import median

import torch
from workload import seconds_of

from clbench.backbones.locate import locate_backbone
from clbench.cli.output import print_table
from clbench.protocol.settings import Execution
from clbench.runner.device import choose_compute_mode, choose_device, prepare_network, tuned_for

STEPS = 3


def measure(options: Namespace, folder: Path) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "compiled")
    device, execution = choose_device(options.device), Execution(precision=options.precision, compile="on")
    source = locate_backbone("vit_base_patch16_224.random", download=False)
    backbone = source.build(224, pretrained=True).to(device)
    prepare_network(backbone, choose_compute_mode(execution, device, backbone))
    images = torch.randn(options.batch_size, 3, 224, 224, device=device)
    ways = {
        "Uncompiled": backbone,
        "Block by block": backbone,
        "Whole": partial(backbone.through, backbone.net),
    }
    rows = []
    with tuned_for(device, execution):
        # The compiler's own start is the same either way.
        torch.compile(torch.sin)(images)
        for name, network in ways.items():

            def step(network: torch.nn.Module = network) -> None:
                network(images).square().mean().backward()

            with backbone.compute_mode.compiling_if(name != "Uncompiled"):
                first, *later = (seconds_of(step, device) for _ in range(1 + STEPS))
            rows.append([name, f"{first:.1f}", f"{median(later):.3f}"])
    print(f"ViT-B/16 at 224 px, forward and backward, {options.batch_size} images")
    print_table(["Seconds", "First step", "Later steps"], rows, numbers=["First step", "Later steps"])
