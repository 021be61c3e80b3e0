"""The RGB images of EuroSAT (Helber et al., 2019). It has no official split."""

from clbench.data.archives import Bundle
from clbench.data.classes import ClassList
from clbench.data.layouts import (
    Source,
    chosen_from,
    held_out_portion,
    training_portion,
    unsplit_class_folders,
)
from clbench.data.remotes import WebFile, WebFiles, hub_address

_CLASSES = (
    *("AnnualCrop", "Forest", "HerbaceousVegetation", "Highway", "Industrial"),
    *("Pasture", "PermanentCrop", "Residential", "River", "SeaLake"),
)
# The authors' archive, at the address and with the checksum that torchvision uses.
_ARCHIVE = WebFile(
    f"{hub_address()}/datasets/torchgeo/eurosat/resolve/c877bcd43f099cd0196738f714544e355477f3fd/EuroSAT.zip",
    "c8fa014336c82ac7804f0398fcb19387",
    "md5",
)

_WHOLE = Source(
    name="eurosat",
    classes=ClassList(_CLASSES, numbered_from=()),
    folder_pattern="eurosat",
    layouts=(unsplit_class_folders,),
    bundles=(Bundle.of(_ARCHIVE.name), Bundle.of("EuroSAT_RGB.zip")),
    remotes=(WebFiles([_ARCHIVE]),),
    by_hand=f"By hand: put {_ARCHIVE.url} in {{folder}}.",
)
SOURCES = {
    "eurosat": chosen_from(_WHOLE, "eurosat", training_portion(), held_out_portion()),
    "eurosat-lite": chosen_from(_WHOLE, "eurosat-lite", training_portion(350), held_out_portion(200)),
}
