"""PACS (Li et al., 2017): photos, paintings, cartoons and sketches of seven classes.

Its official lists serve domain generalisation, which tests on whole domains, so the split is ours.
"""

from clbench.data.archives import Bundle
from clbench.data.classes import ClassList
from clbench.data.layouts import (
    ParquetFiles,
    Source,
    chosen_from,
    held_out_portion,
    training_portion,
    unsplit_class_folders,
)
from clbench.data.remotes import WebFile, WebFiles, hub_address

# The revision and the checksum are as users of this copy report them.
_REVISION = "394113073258ead631f617d2e13bb377c0715c4b"
_ON_HUB = WebFile(
    f"{hub_address()}/datasets/flwrlabs/pacs/resolve/{_REVISION}/data/train-00000-of-00001.parquet",
    "4fc041ee92eec6043fe6e2859e8bdd138e5f958bc621afd153879812cbe65ff5",
)

_WHOLE = Source(
    name="pacs",
    classes=ClassList(("dog", "elephant", "giraffe", "guitar", "horse", "house", "person")),
    folder_pattern="pacs",
    layouts=(unsplit_class_folders, ParquetFiles(test_names=())),
    bundles=(Bundle.of("PACS.zip"),),
    remotes=(WebFiles([_ON_HUB]),),
    by_hand=f"By hand: put {_ON_HUB.url}, or the authors' DOMAIN/CLASS folders, in {{folder}}.",
)
SOURCES = {
    "pacs": chosen_from(_WHOLE, "pacs", training_portion(), held_out_portion()),
    "pacs-lite": chosen_from(_WHOLE, "pacs-lite", training_portion(60), held_out_portion(40)),
}
