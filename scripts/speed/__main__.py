"""Measures clbench's speed. Run `python scripts/speed --help` on an idle machine."""

import argparse
import os
import tempfile
from pathlib import Path

import alignment
import cached_features
import compiling
import host
import site_building
import streaming
import vit_step
import whole_run

MEASURES = {
    "run": whole_run,
    "step": vit_step,
    "compiling": compiling,
    "host": host,
    "alignment": alignment,
    "cache": cached_features,
    "memory": streaming,
    "site": site_building,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python scripts/speed", description=__doc__)
    parser.add_argument(
        "measures", nargs="*", metavar="|".join(MEASURES), help="default: all but step and compiling"
    )
    parser.add_argument("--device", help="default: CUDA if there is one, else the CPU")
    parser.add_argument("--precision", default="auto", choices=["auto", "fp32", "bf16", "fp16"])
    parser.add_argument("--compile", default="auto", choices=["auto", "on", "off"])
    parser.add_argument("--data-root", type=Path, help="a folder that holds CIFAR-100, to run on `lite`")
    parser.add_argument("--skip-plain", action="store_true", help="leave out the slowest baselines")
    parser.add_argument(
        "--repeats", type=int, default=1, help="for run: time it this often, and give the median"
    )
    parser.add_argument(
        "--against",
        type=Path,
        help="for host and step: a folder with another clbench, from pip install --target",
    )
    generated = parser.add_argument_group(
        "without --data-root: generated JPEGs, and a backbone of your choice"
    )
    generated.add_argument("--backbone", default="resnet18.random")
    generated.add_argument("--image-size", type=int, default=64)
    generated.add_argument("--batch-size", type=int, default=32)
    generated.add_argument("--epochs", type=int, default=3)
    generated.add_argument("--per-class", type=int, default=64, help="training images of each of 20 classes")
    options = parser.parse_args()
    if unknown := set(options.measures) - MEASURES.keys():
        parser.error(f"unknown measure {unknown.pop()!r}: choose from {', '.join(MEASURES)}")
    if options.against and not (options.against / "clbench" / "__init__.py").is_file():
        parser.error(
            f"{options.against} holds no clbench. Use: pip install --no-deps --target FOLDER CHECKOUT"
        )
    if options.repeats < 1:
        parser.error("--repeats must be 1 or more")
    for name in options.measures or [name for name in MEASURES if name not in ("step", "compiling")]:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["CLBENCH_CACHE"] = str(Path(folder, "cache"))
            MEASURES[name].measure(options, Path(folder))
        print(flush=True)


main()
