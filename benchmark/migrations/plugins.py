"""The fingerprints that earlier releases gave a method's source.

They covered the built-in files that it imports, as those were in 6ca44aa. That release hashed a plug-in's
text, and 38e84b5 its syntax tree.
"""

import json
from collections.abc import Collection
from hashlib import sha256
from importlib.util import decode_source
from pathlib import Path

from clbench.files import fingerprint
from clbench.plugins.registry import built_in_folder
from clbench.plugins.source import Source, syntax_of

_FILES = json.loads(Path(__file__).with_name("method_files.json").read_bytes())


def earlier_fingerprints(source: Source) -> list[str]:
    return fingerprints_with(source.own_files, built_in_digests(source))


def built_in_digests(source: Source) -> list[str]:
    names = {file.relative_to(built_in_folder()).as_posix() for file in source.built_in_files}
    names |= {other for name in names & _FILES.keys() for other in _FILES[name]["imports"]}
    return sorted(_FILES[name]["digest"] if name in _FILES else name for name in names)


def fingerprints_with(own_files: Collection[Path], digests: list[str]) -> list[str]:
    texts = [decode_source(file.read_bytes()) for file in own_files]
    return [
        fingerprint(sorted([sha256(text.encode()).hexdigest() for text in contents] + digests))
        for contents in (map(syntax_of, texts), texts)
    ]
