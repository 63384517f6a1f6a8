"""Image files, folders of them and CIFAR's records through the command, against Pillow and NumPy."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from safetensors.numpy import load_file

MODEL = """[Model]
loss = cross
batch_size = 8
epochs = 6
[Optimizer]
learning_rate = 0.02
[train_set]
type = dir
path = photos
[in]
type = input
input_shape = 3:8:8
flatten = true
[out]
type = fully_connected
unit = 3
activation = softmax
"""
COLOURS = {"red": (200, 30, 30), "green": (30, 200, 30), "Blue sky": (30, 30, 200)}


def picture(height=12, width=20):
    """Smooth, and without any symmetry."""
    y, x = np.mgrid[:height, :width] / np.array([height, width])[:, None, None]
    return Image.fromarray((np.dstack([y, x, x * y, 1 - y * y]) * 255).astype(np.uint8))


def seen(trestle, name, shape, status=0):
    (trestle.folder / "id.ini").write_text(f"[in]\ntype = input\ninput_shape = {shape}\n")
    result = trestle.run("predict", "id.ini", "--input", name, "--output=y.npy", status=status)
    return result.stderr if status else np.load(trestle.folder / "y.npy")[0].transpose(1, 2, 0) * 255


def on_white(image):
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        *(("a.png", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")),
        ("a.png", "RGB", {"transparency": (0, 0, 0)}),
        ("a.png", "L", {"transparency": 0}),
        ("a.png", "P", {"bits": 4}),
        ("a.bmp", "P", {}),
        *(("a.BMP", mode, {}) for mode in ("RGB", "L", "1")),
        *(("a.jpg", mode, {"subsampling": 0}) for mode in ("RGB", "L", "CMYK")),
        ("a.jpeg", "RGB", {"progressive": True, "subsampling": 0}),
        ("a.jpg", "RGB", {"format": "PNG"}),
    ],
)
def test_pixels_are_pillows(trestle, name, mode, options):
    picture().convert(mode).save(trestle.folder / name, **options)
    expected = on_white(Image.open(trestle.folder / name))
    assert seen(trestle, name, "3:12:20") == pytest.approx(np.array(expected.convert("RGB")), abs=3.01)
    assert seen(trestle, name, "1:12:20")[..., 0] == pytest.approx(np.array(expected.convert("L")), abs=3.01)


def test_sixteen_bits_opacity_and_flat_inputs(trestle):
    grey = np.array(picture().convert("L"))
    Image.fromarray(grey.astype(np.uint16) * 257).save(trestle.folder / "deep.png")
    assert seen(trestle, "deep.png", "1:12:20")[..., 0] == pytest.approx(grey)
    assert seen(trestle, "deep.png", "240").ravel() == pytest.approx(grey.ravel())
    picture().save(trestle.folder / "a.png")
    assert seen(trestle, "a.png", "4:12:20") == pytest.approx(np.array(picture()))


@pytest.mark.parametrize(("colour_type", "channels"), [(0, 1), (4, 2), (2, 3), (6, 4)])
def test_sixteen_bits_of_each_colour_type(trestle, colour_type, channels):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    values = np.random.default_rng(0).integers(65536, size=(5, 7, channels)).astype(">u2")
    header = b"IHDR" + struct.pack(">2I5B", 7, 5, 16, colour_type, 0, 0, 0)
    data = b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in values))
    (trestle.folder / "a.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [header, data, b"IEND"]))
    )
    expected = values / 257
    if channels % 2 == 0:
        expected = 255 + (expected[..., :-1] - 255) * expected[..., -1:] / 255
    assert seen(trestle, "a.png", "3:5:7") == pytest.approx(np.broadcast_to(expected, (5, 7, 3)), abs=2)


@pytest.mark.parametrize(("name", "mode"), [("a.png", "1"), ("a.jpg", "L"), ("a.bmp", "1")])
def test_an_image_that_packs_very_well_is_not_taken_as_cut_short(trestle, name, mode):
    Image.new(mode, (2000, 2000)).save(trestle.folder / name, optimize=True, progressive=True)
    assert not seen(trestle, name, "1:4:4").any()


@pytest.mark.parametrize("size", [(255, 256), (300, 500)])
def test_a_png_of_many_chunks_is_exact(trestle, size):
    noise = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)
    Image.fromarray(noise).save(trestle.folder / "a.png")
    assert seen(trestle, "a.png", f"1:{size[0]}:{size[1]}")[..., 0] == pytest.approx(noise, abs=0.01)


@pytest.mark.parametrize("size", [(7, 5), (62, 50), (90, 100)])
def test_resizing_averages_as_pillow_does(trestle, size):
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8))
    noise.save(trestle.folder / "a.png")
    expected = np.array(noise.resize(size, Image.Resampling.BILINEAR))
    ours = seen(trestle, "a.png", f"3:{size[1]}:{size[0]}")
    assert ours[1:-1, 1:-1] == pytest.approx(expected[1:-1, 1:-1], abs=1.5)


@pytest.mark.parametrize(("name", "orientation"), [*(("a.jpg", n) for n in range(1, 9)), ("a.png", 6)])
def test_a_phones_photo_is_turned_upright(trestle, name, orientation):
    exif = Image.Exif()
    exif.endian = "<>"[orientation % 2]
    exif.update({0x10F: "maker", 0x112: orientation})
    picture(60, 100).convert("RGB").save(trestle.folder / name, exif=exif, quality=98)
    upright = ImageOps.exif_transpose(Image.open(trestle.folder / name))
    expected = np.array(upright.resize((16, 24), Image.Resampling.BILINEAR))
    assert seen(trestle, name, "3:24:16") == pytest.approx(expected, abs=5)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.bmp"])
def test_a_damaged_image_is_refused_by_name(trestle, name):
    picture(60, 100).convert("RGB").save(trestle.folder / name)
    whole = (trestle.folder / name).read_bytes()
    for damaged in whole[: len(whole) * 3 // 4], whole[:20], b"", b"<html>Not found</html>":
        (trestle.folder / name).write_bytes(damaged)
        assert name in seen(trestle, name, "3:8:8", status=2)


def test_a_jpeg_is_refused_only_for_flaws_that_lose_pixels(trestle):
    picture().convert("RGB").save(trestle.folder / "a.jpg", progressive=True)
    whole, expected = (trestle.folder / "a.jpg").read_bytes(), seen(trestle, "a.jpg", "3:8:8")
    table, last = whole.find(b"\xff\xc4"), whole.rfind(b"\xff\xc4")
    for harmless in whole[:table] + b"stray" + whole[table:], whole + b"a trailer":
        (trestle.folder / "a.jpg").write_bytes(harmless)
        assert seen(trestle, "a.jpg", "3:8:8") == pytest.approx(expected)
    for damaged, cause in (
        (whole[: table + 5] + b"\xff" * 16 + whole[table + 21 :], "Huffman table"),
        (whole[:last], "cut short"),
        (whole.replace(b"\xff\xc2", b"\xff\xca", 1), "arithmetic coding"),
        (whole[: whole.rfind(b"\xff\xda") + 10] + b"\xff\xd9", "premature end"),
        (whole[:last] + whole[table : whole.find(b"\xff\xc4", whole.find(b"\xff\xda"))] * 100, "100 scans"),
    ):
        (trestle.folder / "a.jpg").write_bytes(damaged)
        assert cause in seen(trestle, "a.jpg", "3:8:8", status=2)


@pytest.mark.parametrize("size", [(191, 100), (193, 97), (389, 195), (1203, 901)])
def test_a_large_jpeg_gives_what_resizing_all_its_pixels_would(trestle, size):
    blobs = np.random.default_rng(0).integers(256, size=(12, 20, 3), dtype=np.uint8)
    Image.fromarray(blobs).resize(size).save(trestle.folder / "a.jpg", quality=95)
    expected = np.array(Image.open(trestle.folder / "a.jpg").resize((32, 16), Image.Resampling.BILINEAR))
    error = np.abs(seen(trestle, "a.jpg", "3:16:32") - expected)[1:-1, 1:-1]
    assert error.mean() < 1.2 and error.max() < 7


@pytest.fixture
def photos(trestle):
    (trestle.folder / "m.ini").write_text(MODEL)
    for name, colour in COLOURS.items():
        (trestle.folder / "photos" / name / "more").mkdir(parents=True)
        for number, file in enumerate(["a.png", "b.JPG", "c.bmp", "more/d.png"] * 3):
            path = trestle.folder / "photos" / name / file
            Image.new("RGB", (5 + number, 30), colour).save(path.with_stem(str(number)))
    return trestle.folder / "photos"


def test_folders_train_and_a_checkpoint_alone_names_photos(trestle, photos, engine):
    for litter in ".DS_Store", "red/._0.png", "red/Thumbs.db", ".ipynb_checkpoints/0.png", "red/notes.txt":
        (photos / litter).parent.mkdir(exist_ok=True)
        (photos / litter).write_text("not an image")
    settings = ["normalize=true", "random_crop=1", "random_flip=true", "validation_split=0.25"]
    run = ["train", "m.ini", "--engine", engine, *(f"--set=train_set.{setting}" for setting in settings)]
    assert "photos/red/notes.txt\n" in trestle.run(*run, "--save=m.safetensors").stderr
    [scores] = trestle.json("eval", "m.safetensors", "--confusion")
    assert scores["classes"] == ["Blue sky", "green", "red"]
    assert scores["confusion"] == (3 * np.eye(3)).tolist()

    photos.rename(trestle.folder / "gone")
    for number, colour in enumerate(COLOURS.values()):
        Image.new("RGB", (400, 300), colour).save(trestle.folder / f"{number}.jpg")
    lines = trestle.json("predict", "m.safetensors", "--input", "0.jpg", "1.jpg", "2.jpg")
    assert [line["class"] for line in lines] == list(COLOURS)
    assert sum(guess["probability"] for guess in lines[0]["top"]) == pytest.approx(1)
    assert trestle.run("predict", "m.safetensors", "--input=1.jpg").stdout.startswith("1.jpg  green ")


def test_a_folder_from_macos_is_the_same_class(trestle, photos):
    (photos / "red").rename(photos / "dore\u0301")
    trestle.run("train", "m.ini", "--save=m.safetensors")
    Image.new("RGB", (8, 8), COLOURS["red"]).save(trestle.folder / "a.png")
    assert trestle.json("predict", "m.safetensors", "--input=a.png")[0]["class"] == "dor\u00e9"


def test_an_empty_folder_is_not_a_class(trestle, photos):
    (photos / "amber").mkdir()
    assert f"is not a class: {photos}/amber\n" in trestle.run("train", "m.ini").stderr


def test_a_damaged_validation_image_is_found_before_the_first_step(trestle, photos):
    (photos / "red/broken.png").write_text("")
    sound = ["train_set.type=random", "train_set.path=", "train_set.samples=16", "model.save_steps=1"]
    settings = [f"--set={key}" for key in (*sound, "valid_set.type=dir", "valid_set.path=photos")]
    assert "broken.png" in trestle.run("train", "m.ini", "--save=m.safetensors", *settings, status=2).stderr
    assert not (trestle.folder / "m.safetensors").exists()


def test_caching_and_threads_change_nothing(trestle, photos):
    def losses(*settings):
        arguments = [f"--set=train_set.{setting}" for setting in settings]
        return [epoch["loss"] for epoch in trestle.json("train", "m.ini", *arguments)]

    assert losses("workers=1") == losses("workers=5", "cache_mib=0", "path=", "dir_path=photos")


def test_bad_folders_are_refused(trestle, photos):
    def refusal(*settings):
        return trestle.run("train", "m.ini", *(f"--set={setting}" for setting in settings), status=2).stderr

    assert "there are 3 classes" in refusal("out.unit=2")
    assert "a folder of PNG" in refusal("train_set.path=photos/red/more")
    assert "No such file" in refusal("train_set.path=nowhere")
    assert "channels:height:width" in refusal("in.input_shape=8:8:3")
    (photos / "red/broken.png").write_text("")
    assert "photos/red/broken.png" in refusal()
    photos.rename(trestle.folder / "train")
    assert "looks like the training set" in refusal("train_set.path=.")


@pytest.mark.parametrize(
    ("settings", "classes", "column"),
    [(["type=cifar10"], 10, 0), (["type=cifar100"], 100, 1), (["type=cifar100", "coarse=true"], 20, 0)],
)
def test_cifar_records_train_as_arrays_do(trestle, settings, classes, column):
    def trained(*keys, status=0):
        arguments = [f"--set=train_set.{key}" for key in ("normalize=true", *keys)]
        shape = ["--set=in.input_shape=3:32:32", f"--set=out.unit={classes}", "--set=model.epochs=1"]
        result = trestle.run("train", "m.ini", *shape, *arguments, "--save=m.safetensors", status=status)
        return result.stderr if status else load_file(trestle.folder / "m.safetensors")["out:weight"].tolist()

    (trestle.folder / "m.ini").write_text(MODEL)
    random = np.random.default_rng(0)
    x = random.integers(256, size=(30, 3072), dtype=np.uint8)
    y = random.integers(
        [10] if classes == 10 else [20, 100], size=(30, 1 if classes == 10 else 2), dtype=np.uint8
    )
    np.hstack([y, x])[:11].tofile(trestle.folder / "part_1.bin")
    np.hstack([y, x])[11:].tofile(trestle.folder / "part_2.bin")
    np.save(trestle.folder / "x.npy", x.reshape(30, 3, 32, 32).transpose(0, 2, 3, 1).copy())
    np.save(trestle.folder / "y.npy", y[:, column])
    expected = trained("type=npy", "path=x.npy", "labels=y.npy")
    assert trained("type=npy", "path=x.npy", "labels=y.npy", "cache_mib=0") == expected
    assert trained(*settings, "path=part_*.bin") == expected
    assert "x.npy: its" in trained(*settings, "path=x.npy", status=2)
