"""The names on the contact sheet."""

import shutil
from pathlib import Path

import matplotlib
import pytest
from PIL import Image

import clbench
from clbench.inspection import data_check as contact_sheet
from support.datasets import write_class_folders


@pytest.fixture
def caption(tmp_path, monkeypatch):
    """The pixels of a class's caption, on a machine whose only font is a mathematical one."""
    font = Path(matplotlib.get_data_path(), "fonts", "ttf", "STIXGeneral.ttf")
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", lambda: [str(font)])
    contact_sheet._font_files.cache_clear()
    contact_sheet._font_with.cache_clear()

    def caption(name):
        write_class_folders(tmp_path / "p", [f"a{name}", "b"], per_class=5)
        clbench.check_data(data=tmp_path / "p", backbone="tiny-resnet", sheet=tmp_path / "sheet.png")
        shutil.rmtree(tmp_path / "p")
        with Image.open(tmp_path / "sheet.png") as sheet:
            return sheet.crop((0, contact_sheet.CAPTION, sheet.width, 2 * contact_sheet.CAPTION)).tobytes()

    return caption


@pytest.mark.parametrize(("one", "other"), [("café", "cafè"), ("кот", "кит"), ("猫", "犬")])
def test_names_outside_ascii_can_be_told_apart(caption, one, other):
    assert caption(one) != caption(other)


def test_a_character_is_spelt_as_its_code_only_if_no_font_has_it(caption):
    assert caption("猫") == caption(r"\u732b")
    assert caption("\N{SCRIPT SMALL G}") != caption(r"\u210a")
