import random
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import pyvips
from PIL import Image, ImageCms, ImageOps

from haat_arch.data.images import Picture, distinct_names, read_picture, write_picture
from haat_arch.errors import UserError
from tests.helpers import photo

ICC = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.mark.parametrize("name", ["a[Q=1].png", "é.TIFF"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 1, 2), (1, 7, 3), (5, 7, 4)])
def test_round_trips(name, dtype, shape):
    pixels = np.random.default_rng(0).integers(1, np.iinfo(dtype).max, shape, dtype)
    write_picture(Picture(pixels), Path(name))
    got = read_picture(Path(name)).pixels
    assert got.dtype == dtype and np.array_equal(got, pixels)


@pytest.mark.parametrize(
    ("suffix", "mode", "becomes"),
    [
        *[(".png", mode, mode) for mode in ("L", "LA", "RGB", "RGBA", "I;16")],
        *[(".bmp", mode, mode) for mode in ("L", "RGB")],
        *[(suffix, "P", "RGB") for suffix in (".png", ".bmp", ".tif", ".gif")],
        *[(suffix, "1", "L") for suffix in (".png", ".bmp", ".tif")],
        *[(suffix, "CMYK", "RGB") for suffix in (".jpg", ".tif")],
        *[(suffix, "RGBA", "RGBA") for suffix in (".webp", ".tif")],
        (".jpg", "L", "L"),
    ],
)
def test_reads_what_pillow_reads(suffix, mode, becomes):
    rgba = Image.fromarray(np.dstack([photo(9, 13), photo(9, 13, 1)[..., 0] | 1]))
    (rgba if "A" in mode else rgba.convert("RGB")).convert(mode).save(f"a{suffix}")
    wanted = np.atleast_3d(Image.open(f"a{suffix}").convert(becomes))
    got = read_picture(Path(f"a{suffix}")).pixels
    assert got.shape == wanted.shape and np.abs(got.astype(int) - wanted).max() <= 1


@pytest.mark.parametrize("mode", ["P", "L", "RGB"])
def test_a_transparent_colour_becomes_alpha(mode):
    image = Image.fromarray(photo(9, 13)).convert(mode)
    image.save("a.png", transparency=image.getpixel((0, 0)))
    alpha = read_picture(Path("a.png")).pixels[..., -1]
    assert np.array_equal(alpha, np.asarray(Image.open("a.png").convert("RGBA"))[..., 3])


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", [2, 6, 7])
def test_rotation_is_applied_and_the_profile_kept(suffix, orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    Image.fromarray(photo(9, 13)).save(f"a{suffix}", exif=exif, icc_profile=ICC)
    picture = read_picture(Path(f"a{suffix}"))
    assert np.array_equal(picture.pixels, ImageOps.exif_transpose(Image.open(f"a{suffix}")))
    write_picture(picture, Path(f"b{suffix}"))
    again = Image.open(f"b{suffix}")
    assert again.info["icc_profile"] == ICC and again.getexif().get(0x112, 1) == 1


@pytest.mark.parametrize("suffix", [".png", ".gif", ".webp", ".tif"])
def test_animations_are_refused(suffix):
    first, second = (Image.fromarray(photo(8, 8, seed)) for seed in range(2))
    first.save(f"a{suffix}", save_all=True, append_images=[second])
    with pytest.raises(UserError, match="2 frames"):
        read_picture(Path(f"a{suffix}"))


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp", ".tif", ".bmp"])
def test_truncated_files_are_refused(suffix):
    Image.fromarray(photo(99, 99)).save(path := Path(f"a{suffix}"))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(UserError, match="unreadable"):
        read_picture(path)


def test_huge_images_are_refused_from_the_header():
    Image.new("L", (1, 1)).save(path := Path("a.png"))
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", 50_000, 50_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    with pytest.raises(UserError, match="50000x50000 is over the limit"):
        read_picture(path)


@pytest.mark.parametrize("seed", range(30))
def test_names_never_collide(seed):
    pool = [Path(s + x) for s in ("a", "A", "a_png", "a_png_2", "b/a") for x in (".png", ".jpg")]
    paths = random.Random(seed).choices(pool, k=seed % 9 + 1)
    assert len({name.lower() for name in distinct_names(paths)}) == len(paths)


def test_cmyk_goes_through_its_profile():
    wanted = photo(9, 13) // 2 + 64
    pyvips.Image.new_from_array(wanted, interpretation="srgb").icc_transform("cmyk").tiffsave(
        "a.tif"
    )
    picture = read_picture(Path("a.tif"))
    assert picture.icc is None and np.abs(picture.pixels.astype(int) - wanted).mean() < 4
