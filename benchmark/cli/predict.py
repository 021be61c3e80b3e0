"""`clbench predict`."""

import json
import logging
from pathlib import Path
from typing import Annotated

import typer

import clbench
from clbench.cli import options
from clbench.cli.output import print_table

log = logging.getLogger(__name__)


def predict(
    run: Annotated[Path, typer.Argument(help="The folder of a run that saved its model.")],
    images: Annotated[list[Path], typer.Argument(help="Image files, or folders of them.")],
    as_json: Annotated[bool, typer.Option("--json", help="An array of {image, class, score}.")] = False,
    device: options.Device = None,
    trust_code: options.TrustCode = False,
) -> None:
    """Classify new images with a trained model."""
    found = clbench.predict(run, images, device=device, trust_code=trust_code)
    if as_json:
        rows = [{"image": item.image, "class": item.class_name, "score": item.score} for item in found.items]
        print(json.dumps(rows, indent=1))
    elif found.items:
        cells = ([item.image, item.class_name, f"{item.score:.3f}"] for item in found.items)
        print_table(["Image", "Class", "Score"], cells, numbers=["Score"])
    for problem in found.problems:
        log.error("%s", problem)
    raise typer.Exit(1 if found.problems else 0)
