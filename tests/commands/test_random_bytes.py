"""Each of our parsers gives a value or an InputError, whatever bytes it gets."""

import random
import shutil
from pathlib import Path

import pytest

import clbench
from clbench.data.own import own_dataset
from clbench.entries.layout import read_manifest, read_metadata
from clbench.protocol.registry import find_benchmark
from clbench.results.store import read_sound_result, read_tuning_log
from support.cases import case_numbers
from support.data_images import put
from support.runs import PRETRAINING_TOML, TINY_TOML

ROOT = Path(__file__).parents[2]
ENTRY = ROOT / "submissions" / "feature-anchor"
PIECES = [
    b'"',
    b"'",
    b"[",
    b"]",
    b"{",
    b"}",
    b",",
    b"=",
    b".",
    b"\n",
    b"\0",
    b"\\",
    b"-",
    b"\xff",
    b"9" * 5000,
]
VALUES = [
    b"true",
    b"0",
    b"-1",
    b"1e999",
    b'""',
    b'"x"',
    b"[]",
    b"[[]]",
    b"{}",
    b"null",
    b'["a", 1]',
    b"9" * 30,
]
PARSERS = {
    "list.csv": (b"Title\npath,label,is_valid\n" + b'a.png,cat,0\n"b.png",dog,0\nc.png,dog,1\n', own_dataset),
    "tiny.toml": (TINY_TOML.encode(), find_benchmark),
    "stages.toml": (PRETRAINING_TOML.encode(), find_benchmark),
    "submission.toml": ((ENTRY / "submission.toml").read_bytes(), lambda path: read_metadata(path.parent)),
    "manifest.json": ((ENTRY / "manifest.json").read_bytes(), lambda path: read_manifest(path.parent)),
    "result.json": (next(ENTRY.rglob("result.json")).read_bytes(), read_sound_result),
    "log.json": ((ROOT / "methods" / "tuning" / "ewc.json").read_bytes(), read_tuning_log),
}


def garbled(content, generator):
    if generator.random() < 0.1:
        return generator.randbytes(generator.randrange(300))
    if generator.random() < 0.5:
        lines = content.split(b"\n")
        at = generator.randrange(len(lines))
        key, mark, value = lines[at].partition(b": " if b": " in lines[at] else b"= ")
        lines[at] = key + mark + generator.choice(VALUES) + b"," * value.endswith(b",")
        return b"\n".join(lines)
    for _ in range(generator.randint(1, 3)):
        at, piece = generator.randrange(len(content)), generator.choice([*PIECES, generator.randbytes(2)])
        content = content[:at] + piece + content[at + generator.randrange(3) :]
    return content


@pytest.mark.parametrize("name", PARSERS)
def test_a_parser_accepts_or_explains(name, tmp_path):
    for image in "abc":
        put(tmp_path / f"{image}.png", "")
    content, parse = PARSERS[name]
    parse(put(tmp_path / name, content))
    messages = []
    for case in case_numbers(100):
        try:
            parse(put(tmp_path / name, garbled(content, random.Random(case))))
        except clbench.InputError as error:
            messages.append(str(error))
    assert messages
    assert max(map(len, messages)) < 10_000


def test_a_garbled_entry_stops_no_site(tmp_path):
    shutil.copytree(ROOT / "submissions" / "linear-evaluation", tmp_path / "good")
    for case in case_numbers(6):
        generator = random.Random(case)
        entry = Path(shutil.copytree(ENTRY, tmp_path / "bad", dirs_exist_ok=True))
        file = generator.choice(sorted(path for path in entry.rglob("*") if path.is_file()))
        file.write_bytes(garbled(file.read_bytes(), generator))
        assert "good" in set(clbench.leaderboard_frame(tmp_path).entry)
