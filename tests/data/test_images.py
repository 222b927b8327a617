"""Images with classes or captions: how they are read, stored and shown to a model."""

import gzip
import io
import struct
import tarfile
import zlib

import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image

from manyheads.configs import UserError
from manyheads.data import UNSCORED, Batches, Dataset, Form, Validation, dump, open_corpus, prepare
from manyheads.data.images import load_image

PIXELS = np.random.default_rng(0).integers(1, 256, (12, 16, 16), np.uint8)
GREY = Form(image_size=16, channels=1)


def as_file(pixels, format="PNG", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


IDX = {
    "a-images-idx3-ubyte.gz": gzip.compress(struct.pack(">4I", 0x803, 12, 16, 16) + PIXELS.tobytes()),
    "a-labels-idx1-ubyte.gz": gzip.compress(struct.pack(">2I", 0x801, 12) + bytes(n // 4 for n in range(12))),
}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    prepare([write(folder / "train", IDX)], folder / "out", valid=[write(folder / "valid", IDX)], workers=1)
    return str(folder / "out")


def test_every_container_gives_the_same_dataset(tmp_path, as_tar):
    files = [(n, as_file(pixels), n // 4) for n, pixels in enumerate(PIXELS)]
    table = pyarrow.Table.from_pylist([{"image": {"bytes": f, "path": None}, "label": c} for _, f, c in files])
    pyarrow.parquet.write_table(table, parquet := io.BytesIO())

    def tar(end, label):
        return as_tar({name: data for n, f, c in files for name, data in [(f"{n}.png", f), (f"{n}.{end}", label % c)]})

    inputs = [
        IDX,
        {f"{c}/{n}.PNG": f for n, f, c in files} | {"README.md": b"about", "classes.txt": b"0"},
        {"a.tar": tar("cls", b"%d\n")},
        {"a.tar": tar("json", b'{"label": %d}')},
        {"a.parquet": parquet.getvalue()},
    ]
    made = [prepare([write(tmp_path / str(n), i)], tmp_path / f"out{n}", workers=1) for n, i in enumerate(inputs)]
    assert len({(result["fingerprint"], result["documents"]) for result in made}) == 1
    assert next(dump(tmp_path / "out0", "train")) == {"image": {"height": 16, "width": 16, "channels": 1}, "label": "0"}


def test_an_epoch_and_validation_have_each_image_once_with_its_class(small, epoch):
    valid = Validation(Dataset(small), seq_len=5, form=GREY._replace(augment=("flip", "crop")))
    expected = sorted((pixels.tobytes(), n // 4) for n, pixels in enumerate(PIXELS))
    for rows in epoch(small, 5, GREY), valid.rows(range(len(valid))):
        assert sorted((i.tobytes(), t) for i, [t] in zip(rows.images, rows.targets, strict=True)) == expected
        assert rows.images.shape == (12, 1, 16, 16) and rows.inputs.tolist() == [[0]] * 12 and rows.segments is None
    assert valid.rows(range(12, 14)).targets.tolist() == [[UNSCORED]] * 2 and valid.tokens == 12
    assert epoch(small, 5, GREY).targets.tolist() != epoch(small, 5, GREY, 1).targets.tolist()


def test_augmentation_depends_only_on_the_position_in_the_run(small):
    def images(*augment, share=range(96)):
        batches = Batches(open_corpus({small: 1}), seq_len=1, batch=96, seed=0, form=GREY._replace(augment=augment))
        return batches.rows(3, share).images[:, 0]

    plain = images()
    flipped = [np.array_equal(new, old[:, ::-1]) for new, old in zip(images("flip"), plain, strict=True)]
    assert 30 < sum(flipped) < 66 and np.array_equal(images("flip")[np.invert(flipped)], plain[np.invert(flipped)])
    shifts = [
        [(y, x) for y in range(5) for x in range(5) if np.array_equal(new, np.pad(old, 2)[y : y + 16, x : x + 16])]
        for new, old in zip(images("shift"), plain, strict=True)
    ]
    assert len({shift for [shift] in shifts}) > 20
    assert len({image.tobytes() for image in images("crop")}) > 90
    assert np.array_equal(images("crop", "shift", "flip")[50:60], images("crop", "shift", "flip", share=range(50, 60)))


RED, HALVES = (200, 30, 30), np.repeat([[0, 255]], 300, axis=1).repeat(600, axis=0).astype(np.uint8)


@pytest.mark.parametrize("side", [8, 100, 700])
@pytest.mark.parametrize(
    ("mode", "colour", "format", "expected"),
    [
        ("RGB", RED, "JPEG", RED),
        ("RGB", RED, "WEBP", RED),
        ("P", RED, "GIF", RED),
        ("CMYK", (55, 225, 225, 0), "JPEG", RED),
        ("RGBA", (0, 0, 255, 128), "PNG", (127, 127, 255)),
        ("LA", (0, 0), "PNG", (255,) * 3),
        ("I;16", 0x8000, "PNG", (128,) * 3),
        ("1", 1, "TIFF", (255,) * 3),
    ],
)
def test_every_colour_mode_becomes_rgb(tmp_path, side, mode, colour, format, expected):
    (tmp_path / "a").write_bytes(as_file(Image.new(mode, (side, side + 3), colour), format))
    assert np.abs(load_image(tmp_path / "a", 4, 3).T - np.array(expected)).max() <= 3


@pytest.mark.parametrize("step", [1, 3, 30])
def test_an_image_is_turned_upright(tmp_path, step):
    exif = Image.Exif()
    exif[0x0112] = 6  # The left of the file is the top of the scene.
    (tmp_path / "a").write_bytes(as_file(HALVES[::step, ::step], "JPEG", exif=exif))
    [image] = load_image(tmp_path / "a", 8, 1)
    assert image[:3].max() < 9 and image[5:].min() > 246


def test_validation_takes_the_centre_of_the_image(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (80, 161, 3), np.uint8)
    (tmp_path / "a").write_bytes(as_file(pixels))
    assert np.array_equal(load_image(tmp_path / "a", 80, 3), pixels[:, 40:120].transpose(2, 0, 1))
    means = pixels[:, 40:120].reshape(4, 20, 4, 20, 3).mean(axis=(1, 3)) @ [0.299, 0.587, 0.114]
    assert np.abs(load_image(tmp_path / "a", 4, 1)[0] - means).max() < 8


def vast():
    """A small file that claims 100 million pixels."""
    header = b"IHDR" + struct.pack(">2I5B", 10_000, 10_000, 8, 0, 0, 0, 0)
    file = as_file(PIXELS[0])
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


GOOD = {"0/a.png": as_file(PIXELS[0]), "1/b.png": as_file(PIXELS[1])}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (GOOD | {"1/c.png": b"<html>"}, r"c\.png: the image cannot be read: it is damaged"),
        (GOOD | {"1/c.jpg": as_file(HALVES, "JPEG")[:900]}, r"c\.jpg: .*truncated"),
        (GOOD | {"1/c.png": vast()}, r"c\.png: .*10,000 x 10,000 pixels"),
        (GOOD | {"1/b.txt": b"a caption"}, r"a\.png: there is no field 'caption'"),
        ({"0/a.png": GOOD["0/a.png"]}, "only the class '0'; put each class in a folder"),
        (dict([*IDX.items()][:1]), "half of a dataset"),
        ({name[:-3]: gzip.decompress(data)[:-1] for name, data in IDX.items()}, "truncated: it ends at image 12"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_named(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        prepare([write(tmp_path / "in", files)], tmp_path / "out", workers=1)


def test_a_caption_is_cut_to_fit_and_the_target_is_where_it_ends(tmp_path, epoch):
    files = {"a.png": as_file(PIXELS[0]), "a.txt": b"ab\r\n", "b.png": as_file(PIXELS[1]), "b.txt": b"much too long"}
    prepare([write(tmp_path / "in", files)], tmp_path / "out", tokenizer="bytes", workers=1)
    rows = epoch(tmp_path / "out", 6, GREY._replace(prefix=(1,)))
    order = rows.targets[:, 0].argsort()
    assert rows.inputs[order].tolist() == [[1, *b"ab", 256, 256, 256], [1, *b"much", 256]] and rows.segments is None
    assert rows.targets[order].tolist() == [[3], [5]] and np.array_equal(rows.images[order, 0], PIXELS[:2])


def test_a_real_webdataset_keeps_its_captions_and_images(shared, tmp_path):
    source = shared / "formats/cc12m-sample.tar"
    with tarfile.open(source) as tar:
        files = {member.name: tar.extractfile(member).read() for member in tar}
    photos = {data.decode(): files[name[:-3] + "jpg"] for name, data in files.items() if name.endswith(".txt")}
    assert prepare([source], tmp_path / "out", workers=1)["records"] == "captions"
    assert sorted(r["text"] for split in ("train", "valid") for r in dump(tmp_path / "out", split)) == sorted(photos)
    rows = Validation(dataset := Dataset(tmp_path / "out"), seq_len=200, form=Form(image_size=32)).rows(range(1))
    photo = Image.open(io.BytesIO(photos[dataset.tokenizer.decode(rows.inputs[0])]))
    assert np.array_equal(rows.images[0], np.asarray(photo.resize((32, 32), Image.BILINEAR)).transpose(2, 0, 1))
