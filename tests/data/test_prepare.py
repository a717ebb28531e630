import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from basicsr.data.paired_image_dataset import PairedImageDataset
from basicsr.utils import tensor2img
from PIL import Image

from haat_arch.data import originals
from haat_arch.data.bicubic import shrink
from tests.helpers import photo, read_rgb, write_rgb

PREPARE = "prepare", "train", "src", "--out", "out", "--patch", 24


def read_with_stock(scale, suffix=".lmdb"):
    """(key, LR, HR) for every sub-image, through BasicSR's own data set."""
    roots = {"dataroot_gt": f"out/HR{suffix}", "dataroot_lq": f"out/LR_x{scale}{suffix}"}
    backend = {"io_backend": {"type": "lmdb" if suffix else "disk"}}
    samples = PairedImageDataset({**roots, **backend, "phase": "val", "scale": scale})
    found = [(Path(s["gt_path"]).stem, *tensor2img([s["lq"], s["gt"]], False)) for s in samples]
    for database in samples.file_client.client._client.values() if suffix else ():
        database.close()
    return sorted(found, key=lambda row: row[0])


def visible():
    return sorted(name for name in os.listdir("out") if not name.startswith("."))


@pytest.mark.parametrize("folders", [False, True])
@pytest.mark.parametrize("size", [(24, 24), (13, 17), (53, 41), (14, 71)])
def test_sub_images_are_cut_from_the_whole_and_cover_it(haat, size, folders):
    image = photo(*size)
    write_rgb(Path("src/a.png"), image)
    haat(*PREPARE, *["--folders"] * folders)
    for scale in 2, 3, 4:
        covered, small = np.zeros(size, bool), shrink(image, scale)
        for key, low, high in read_with_stock(scale, "" if folders else ".lmdb"):
            (top, left), (rows, columns) = map(int, key.split("_")[-2:]), high.shape[:2]
            assert np.array_equal(high, image[top : top + rows, left : left + columns])
            wanted = small[top // scale :, left // scale :][: rows // scale, : columns // scale]
            assert np.array_equal(low, wanted)
            covered[top : top + rows, left : left + columns] = True
        assert covered.sum() == (size[0] // 12 * 12) * (size[1] // 12 * 12)


def test_no_image_is_lost_whatever_its_name_or_kind(haat):
    names = ["src/a.png", "more/a.png", "src/a.v2.png", "src/a.BMP", "src/x2 [b].PNG"]
    names += ["src/写真.png", "src/фото.png", "src/deep/er/a.tif"]
    wanted = [photo(24, 24, seed) for seed in range(12)]
    for name, image in zip(names, wanted, strict=False):
        write_rgb(Path(name), image)
    wanted[8] = wanted[8][..., [0, 0, 0]]
    Image.fromarray(wanted[8][..., 0]).save("src/grey.png")
    Image.fromarray(np.dstack([wanted[9], wanted[0][..., 0]])).save("src/alpha.png")
    cv2.imwrite("src/deep.png", wanted[10][..., ::-1].astype(np.uint16) * 257)
    exif = Image.Exif()
    exif[0x112] = 6
    Image.fromarray(np.rot90(wanted[11])).save("src/turned.png", exif=exif)
    for stray in "Thumbs.db", "._a.png":
        Path("src", stray).write_text("stray")
    haat("prepare", "train", "src", "more", "src/deep", "--out", "out")
    got = [high.tobytes() for _, _, high in read_with_stock(4)]
    assert sorted(got) == sorted(image.tobytes() for image in wanted)


def test_bad_images_are_named_and_the_rest_is_done(haat):
    for name in "good.png", "cut.jpg":
        write_rgb(Path("src", name), photo(96, 96))
    os.truncate("src/cut.jpg", 1500)
    write_rgb(Path("src/dot.png"), photo(5, 40))
    Path("src/empty.png").touch()
    haat(*PREPARE, fails=["cut.jpg", "dot.png", "empty.png", "3 of 4"])
    assert {key.split("_")[1] for key, _, _ in read_with_stock(2)} == {"good"}


def test_existing_data_survives_refusal_and_interruption(haat, monkeypatch):
    write_rgb(Path("src/a.png"), photo())
    haat(*PREPARE)
    before = Path("out/HR.lmdb/data.mdb").read_bytes()
    haat(*PREPARE, fails="--overwrite")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(originals, "shrink", lambda *_: 1 / 0)
        haat(*PREPARE, "--overwrite")
    assert Path("out/HR.lmdb/data.mdb").read_bytes() == before and len(visible()) == 4
    haat(*PREPARE, "--overwrite", "--scale", 2)
    assert visible() == ["HR.lmdb", "LR_x2.lmdb"]


def test_sources_are_never_replaced(haat):
    write_rgb(Path("out/HR/a.png"), photo())
    haat("prepare", "train", "out/HR", "--out", "out", "--folders", "--overwrite", fails="out/HR")
    assert os.listdir("out/HR") == ["a.png"]


def test_refusals(haat, monkeypatch):
    haat(*PREPARE, fails="src")
    write_rgb(Path("src/a.png"), photo())
    haat(*PREPARE, "--patch", 50, fails="multiple of 12")
    nearly_full = shutil.disk_usage(".")._replace(free=9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    haat(*PREPARE, fails="GB free")
    assert visible() == []


def test_benchmark_pairs_are_cropped_to_each_scale(haat):
    image = photo(35, 46)
    for name in "a.png", "a.bmp", "b.v2.png":
        write_rgb(Path("src", name), image)
    haat("prepare", "test", "src", "--out", "out")
    for scale, (height, width) in (2, (34, 46)), (3, (33, 45)), (4, (32, 44)):
        assert sorted(os.listdir(f"out/LR_x{scale}")) == ["a_bmp.png", "a_png.png", "b.v2.png"]
        assert np.array_equal(read_rgb(f"out/HR_x{scale}/b.v2.png"), image[:height, :width])
        assert np.array_equal(read_rgb(f"out/LR_x{scale}/b.v2.png"), shrink(image, scale))
