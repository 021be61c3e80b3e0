"""All six domains of DomainNet (Peng et al., 2019), cleaned version, in the official split."""

from dataclasses import replace
from pathlib import Path

from clbench.data.archives import Bundle
from clbench.data.catalog import DATASETS
from clbench.data.dataset import Dataset, SplitName
from clbench.data.folders import path_list_split
from clbench.data.layouts import ParquetFiles, Source
from clbench.data.remotes import WebFile, WebFiles
from clbench.data.sources import sketch345
from clbench.data.splits import Split, joined_files

# The checksums are those of tensorflow/datasets.
_ARCHIVES = {
    "groundtruth/clipart.zip": "f8f248a3e8bbc9868c523ae24e6601b4c2ad102afc60c0efeb4f3255df22354d",
    "groundtruth/painting.zip": "fa47e6d405503ea0286cabd767f176bd30e988b63ddd7b9db16cf030c9770015",
    "infograph.zip": "891e14f476317e97b6f06d6498c11d0a5b8d0c8b57210765ed9beb072da611fa",
    "quickdraw.zip": "9f37df2a8c3733703dbb35ad9964202a65f675ca30137756457537536b485d84",
    "real.zip": "d7fe010b430c5b510f85d657d38c4a1924822695fabea4fef57bd00dba251d63",
}
_LISTS = {
    "clipart_test.txt": "62c8e36aaba1c41ad9e249099739707220a44c08f167b37ef420f34a31628a6b",
    "clipart_train.txt": "affdadf5f95a7583e6b98030a3d35007e2613ee4dd942393c5a705ec2b429312",
    "infograph_test.txt": "413cfa54ac92e7e6b242f4f09fbd9c8ace85c4deaf3cb6c81ff6b68264460136",
    "infograph_train.txt": "36b44cbd41a2915e0dc73b4f4be8862a6f3c220f93c8d63fb2439beeae3aefda",
    "painting_test.txt": "11472b13b5188e09f06918b12eebb660588c97a20e43e268d9b02e3e37eb8f97",
    "painting_train.txt": "f1da38d50a702fddf1329f85bc607d7a2abcae7e6aec75e1fd49cc1bd340d47b",
    "quickdraw_test.txt": "2a00a60650a453c65c356da748fec54084a197272137c440e7d52d08947357bf",
    "quickdraw_train.txt": "3a5edd3bc215772010eebc87f158707703dd7e48091d13b816af81326a9d1c0f",
    "real_test.txt": "2b3f75bcde309aeb5931292084b2162e936b5f189e3bb1ad716f0f74c460864c",
    "real_train.txt": "19d483256d24aef19e581b65eda8333fd918aef3eb733fe499ff384120e3a289",
}
_FILES = (
    *(WebFile(f"{sketch345.SITE}/domainnet/txt/{name}", checksum) for name, checksum in _LISTS.items()),
    *(WebFile(f"{sketch345.SITE}/{path}", checksum) for path, checksum in _ARCHIVES.items()),
    *sketch345.FILES,
)
_SPLITS: tuple[SplitName, ...] = ("train", "test")


def _official(source: Source, folder: Path) -> Dataset | None:
    """The lists lie beside the domains' folders, or in a neighbouring folder such as `txt`."""
    info = DATASETS[source.name]
    lists = {split: [folder / f"{domain}_{split}.txt" for domain in info.domains] for split in _SPLITS}
    places = (folder, *folder.parents[:2])
    base = next((at for at in places if all((at / domain).is_dir() for domain in info.domains)), None)
    if base is None or not all(path.is_file() for paths in lists.values() for path in paths):
        return None
    splits: dict[SplitName, Split] = {}
    for split, paths in lists.items():
        parts = [replace(path_list_split(path, base, info.classes), watched=[path]) for path in paths]
        splits[split] = joined_files(f"{folder} (all domains, {split})", parts, info.classes)
    return source.found("official lists", folder, splits)


SOURCE = Source(
    name="domainnet",
    classes=sketch345.SOURCE.classes,
    folder_pattern="domainnet",
    layouts=(_official, ParquetFiles()),
    bundles=(Bundle.of(*(file.name for file in _FILES)),),
    remotes=(WebFiles(_FILES),),
    by_hand="By hand: put the six zip files (18 GB) and the twelve lists of the cleaned version at "
    "https://ai.bu.edu/M3SDA/ in {folder}.",
)
