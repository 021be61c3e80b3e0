"""Own data that could be misread without a word. Each case gets its meaning, or a message."""

import shutil

import numpy as np
import pytest
from PIL import Image

import clbench
from clbench.data import images as decode
from clbench.data import own
from clbench.data.locate import locate_dataset
from support.data_images import encode, generate, labelled, loaded, put, put_lines, write_tree
from support.datasets import write_class_folders

NAMES = ["cat", "dog", "emu"]
TRAIN, TEST = generate(3, 4, seed=0), generate(3, 1, seed=1)
CHECK = "data check --backbone tiny-resnet --data"
RUN = "run --backbone tiny-resnet --seeds 1993 --no-reference --device cpu --set epochs=1"


def splits(path):
    dataset = locate_dataset(str(path), path, download=False)
    return loaded(dataset.load("train", 64)), loaded(dataset.load("test", 64))


def rows_of(pictures, folder, names=NAMES):
    write_tree(folder / "photos", pictures, NAMES)
    return [f"photos/{NAMES[p.label]}/{p.number}.png,{names[p.label]}" for p in pictures]


def test_run_and_data_check_show_what_was_understood(cli, tmp_path):
    write_tree(tmp_path / "p" / "train", TRAIN, NAMES)
    write_tree(tmp_path / "p" / "val", TEST, NAMES)
    shown = [cli(f"{CHECK} p").out, cli(f"{RUN} --method linear --data p --tasks 1 --dry-run").err]
    for text in (" ".join(text.split()) for text in shown):
        assert (
            "3 classes, 12 training and 3 test images. Label Training Test Class 0 4 1 cat 1 4 1 dog" in text
        )
        assert "The split comes from the folders train and val." in text


def test_the_account_counts_what_a_limit_and_a_class_order_leave_out(cli, tmp_path):
    write_class_folders(tmp_path / "p", NAMES, per_class=10)
    said = cli(f"{RUN} --method linear --data p --tasks 1 --limit 3 --override class_order=emu,Cat").err
    assert "2 classes, 6 training and 4 test images" in said
    assert (
        "order 'emu', 'cat'.\nclass_order leaves out 'dog'.\nThe limit for each class leaves out 10" in said
    )
    assert clbench.read_result(next(tmp_path.rglob("result.json"))).class_order == [2, 0]


def test_the_contact_sheet_shows_each_class_as_the_network_gets_it(cli, tmp_path):
    for name, colour in {"blue": (0, 0, 250), "red": (250, 0, 0)}.items():
        for number in range(3):
            put(tmp_path / "p" / name / f"{number}.png", encode(Image.new("RGB", (9 + number, 9), colour)))
    assert cli(f"{CHECK} p --sheet sheet.png").status == 0
    sheet = Image.open(tmp_path / "sheet.png")
    assert [sheet.getpixel((x, y)) for y in (90, 220) for x in (60, 530)] == [(0, 0, 250)] * 2 + [
        (250, 0, 0)
    ] * 2
    assert cli(f"{CHECK} p --sheet sheet.pdf").status == 2


@pytest.mark.parametrize("later", ["", ',wide 5"'])
def test_an_open_quote_swallows_no_rows(later, cli, tmp_path):
    rows = ["path,label,note", *rows_of(TRAIN + TEST, tmp_path)]
    rows[7] += ',"blurry'
    rows[11] += later
    done = cli(f"{CHECK} {put_lines(tmp_path / 'a.csv', rows)}")
    assert (done.status, "Line 8 of" in done.out, "quotation mark" in done.out) == (1, True, True)


def test_a_note_may_span_lines_and_its_column_is_reported(tmp_path, caplog):
    rows = [f'{row},"one,\ntwo",{number % 2}' for number, row in enumerate(rows_of(TRAIN, tmp_path))]
    train, test = splits(put_lines(tmp_path / "a.csv", ["path,label,note,fold", *rows]))
    assert sorted(train + test) == labelled(TRAIN)
    assert "if one holds the split, write train and test in it (2): 'note', 'fold'" in caplog.text


@pytest.mark.parametrize(
    ("header", "trained", "tested"),
    [
        ("path,label,is_valid", "False", "True"),
        ("Path,Label,Is Test", "0", "1"),
        ("path,label,is_training_img", "yes", "no"),
        ("filepaths,labels,data set", "train", "valid"),
    ],
)
def test_a_column_that_marks_the_split_is_followed(header, trained, tested, tmp_path):
    rows = [f"{row},{trained}" for row in rows_of(TRAIN, tmp_path)]
    rows += [f"{row},{tested}" for row in rows_of(TEST, tmp_path)]
    assert splits(put_lines(tmp_path / "a.csv", [header, *rows])) == (labelled(TRAIN), labelled(TEST))


def test_rows_that_were_sorted_above_the_header_are_used(tmp_path, caplog):
    rows = [f"{row},x" for row in rows_of(TRAIN, tmp_path)]
    train, test = splits(put_lines(tmp_path / "a.csv", ["May", *rows[:5], "path,label,note", *rows[4:]]))
    assert sorted(train + test) == labelled(TRAIN)
    assert "above the header (1): 'May'" in caplog.text
    assert "repeat an earlier one (1): 'line 8'" in caplog.text


@pytest.mark.parametrize(("encoding", "names"), [("cp1251", ["кот", "пёс", "эму"]), ("shift_jis", "黒酷、")])
def test_an_assumed_encoding_is_named(encoding, names, cli, tmp_path):
    put(tmp_path / "a.csv", "\n".join(["path,label", *rows_of(TRAIN, tmp_path, names)]).encode(encoding))
    done = cli(f"{CHECK} a.csv")
    assert "Windows-1252 is assumed" in done.err
    assert "3 classes" in done.out


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("white", "dtype"), [(4095, "u2"), (1023, "u2"), (255, "u2"), (65535, "u2"), (4095, "f4")]
)
def test_deep_grey_images_equal_their_8_bit_copies(white, dtype, streamed, tmp_path, monkeypatch):
    if streamed:
        monkeypatch.setattr(own, "MAX_DECODED_IMAGES", 0)
        monkeypatch.setattr(own, "MAX_DECODED_FILE_BYTES", 0)
    random = np.random.default_rng(0)
    # The dark class must stay dark, so no image may be scaled by its own brightest pixel.
    for name, brightest in {"dark": 12, "light": 240}.items():
        for part in ("train", "test"):
            grey = random.integers(0, brightest, (8, 8), dtype=np.uint8)
            put(tmp_path / "8" / part / name / "a.png", encode(grey))
            deep = np.round(grey * (white / 255)).astype(dtype)
            put(tmp_path / "deep" / part / name / "a.tif", encode(deep, "TIFF"))
    assert splits(tmp_path / "deep") == splits(tmp_path / "8")


def test_what_decoding_loses_is_reported(cli, tmp_path):
    for number in range(4):
        put(tmp_path / "p" / "ab"[number % 2] / f"{number}.png", encode(np.full((8, 8), number, np.uint8)))
    put(tmp_path / "p" / "a" / "ct.tif", encode(np.eye(8, dtype=np.int32) * -900, "TIFF"))
    pages = [Image.new("L", (8, 8), 9), Image.new("L", (8, 8), 99)]
    put(tmp_path / "p" / "b" / "stack.tif", encode(pages[0], "TIFF", save_all=True, append_images=pages[1:]))
    said = cli(f"{CHECK} p").err
    assert "clipped in 1 of the images: 'ct.tif'" in said
    assert "first page or frame is used of 1 of the images: 'stack.tif'" in said
    assert "almost black" in said


@pytest.mark.parametrize(
    ("folders", "words"),
    [
        (["train/cat", "train/dog", "annotations"], "is train a split with the classes 'cat', 'dog'"),
        (["cat/train", "cat/test", "dog"], "'cat/test' look like test images"),
        (["cat", "cat/test", "dog", "dog/test"], "look like test images"),
        (["cat", "dog", "test/cat", "test/dog"], "If they are splits"),
    ],
)
def test_folders_with_two_meanings_get_a_question(folders, words, tmp_path):
    for number, picture in enumerate(TRAIN):
        put(tmp_path / folders[number % len(folders)] / f"{number}.png", picture.encoded)
    with pytest.raises(clbench.InputError, match=words):
        splits(tmp_path)


@pytest.mark.parametrize("names", [NAMES, ["car", "plane", "train"]])
def test_a_split_within_each_class_is_followed(names, tmp_path):
    write_tree(tmp_path, TRAIN, names, "train/{}.png")
    write_tree(tmp_path, TEST, names, "Test/{}.png")
    assert splits(tmp_path) == (labelled(TRAIN), labelled(TEST))


def test_files_and_links_that_are_left_out_are_counted(cli, tmp_path):
    write_tree(tmp_path / "p" / "train", TRAIN, NAMES)
    for link in ("test", "train/fox"):
        (tmp_path / "p" / link).symlink_to(tmp_path / "unmounted")
    for name in ("a.jp2", "b.JP2", "c.CR2", ".d.png"):
        put(tmp_path / "p" / "train" / "cat" / name, "bytes")
    said = cli(f"{RUN} --method linear --data p --tasks 1").err
    assert "links that lead nowhere (2): 'test', 'train/fox'" in said
    assert "files with .jp2, which clbench does not read as images (2)" in said
    assert "files with .cr2, which clbench does not read as images (1)" in said
    assert "operating system (1): 'train/cat/.d.png'" in said
    assert "No test images were given" in said


def test_images_in_two_classes_are_named(cli, tmp_path):
    write_tree(tmp_path / "p", TRAIN, NAMES)
    shutil.copytree(tmp_path / "p" / "cat", tmp_path / "p" / "kitten")
    assert "more than one class (4) cannot be learnt. They are in 'cat', 'kitten'" in cli(f"{CHECK} p").err


@pytest.mark.parametrize(
    ("method", "warned"),
    [("linear", True), ("slow-learner", True), ("replay", False), ("linear-replay", False)],
)
def test_a_task_of_one_class_gets_a_warning_and_a_note(method, warned, cli, tmp_path):
    write_class_folders(tmp_path / "p", classes=4, per_class=5)
    done = cli(f"{RUN} --method {method} --data p --tasks 2 --override task_sizes=3,1")
    words = "1 of the 2 tasks has one class. Cross-entropy over one class is always 0"
    notes = clbench.read_result(next(tmp_path.rglob("result.json"))).notes
    before_training = done.err.partition("starting")[0]
    assert [words in text for text in (before_training, done.out, " ".join(notes))] == [warned] * 3


def test_heic_photos_are_read_upright(tmp_path):
    pillow_heif = pytest.importorskip("pillow_heif")
    image = Image.new("RGB", (64, 32), (200, 30, 30))
    exif = image.getexif()
    exif[0x0112] = 6
    # Only the plug-in stores the turn in the container, as an iPhone does.
    pillow_heif.register_heif_opener()
    image.save(tmp_path / "IMG_1.HEIC", exif=exif.tobytes())
    pixels = decode.decode((tmp_path / "IMG_1.HEIC").read_bytes(), "IMG_1.HEIC")
    assert pixels.shape == (64, 32, 3)
    assert np.abs(pixels.astype(int) - (200, 30, 30)).max() <= 4


def test_heic_without_its_package_names_the_package(monkeypatch):
    monkeypatch.setattr(decode, "_formats", lambda: ["PNG"])
    with pytest.raises(clbench.InputError, match="pip install pillow-heif"):
        decode.decode(b"ftypheic", "IMG_1.HEIC")
