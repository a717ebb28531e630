import random
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps

from haat_arch.data.listing import distinct_names
from haat_arch.data.picture import Levels, Picture
from haat_arch.data.reading import read_header, read_picture
from haat_arch.data.writing import write_picture
from haat_arch.errors import UserError
from tests.helpers import photo

ICC = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.mark.parametrize("name", ["a[Q=1].png", "é.TIFF"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 1, 2), (1, 7, 3), (5, 7, 4)])
def test_round_trips(name, dtype, shape):
    pixels = np.random.default_rng(0).integers(1, np.iinfo(dtype).max, shape, dtype)
    write_picture(Picture.of_array(pixels), Path(name))
    got = read_picture(Path(name)).pixels
    assert read_picture(name).alpha == (shape[2] in (2, 4))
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
    assert read_header(f"a{suffix}")[:2] == picture.pixels.shape[:2]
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
    with pytest.raises(UserError, match="is over the limit"):
        read_picture(path)


@pytest.mark.parametrize("seed", range(30))
def test_names_never_collide(seed):
    pool = [Path(s + x) for s in ("a", "A", "a_png", "a_png_2", "b/a") for x in (".png", ".jpg")]
    paths = random.Random(seed).choices(pool, k=seed % 9 + 1)
    assert len({name.lower() for name in distinct_names(paths)}) == len(paths)


def test_cmyk_goes_through_its_profile(monkeypatch):
    def transform(cmyk, profile, target, **how):
        assert (profile, how["colorspace"]) == (b"press", "cmyk")
        return cmyk[..., 1:]

    monkeypatch.setattr("imagecodecs.cms_transform", transform)
    inks = np.random.default_rng(0).integers(0, 65535, (3, 5, 4), np.uint16)
    tifffile.imwrite("a.tif", inks, photometric="separated", iccprofile=b"press")
    picture = read_picture(Path("a.tif"))
    assert picture.icc is None and np.array_equal(picture.pixels, inks[..., 1:])


@pytest.mark.parametrize(
    "dtype", ["uint8", "uint16", "int16", "uint32", "float16", "float32", "float64"]
)
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 13])
@pytest.mark.parametrize("layout", ["contig", "separate"])
def test_tiffs_keep_every_band_and_bit(dtype, channels, layout):
    pixels = (np.random.default_rng(0).random((6, 7, channels)) * 200).astype(dtype)
    stored = pixels.transpose(2, 0, 1) if layout == "separate" else pixels
    how = {"planarconfig": layout} if channels > 1 else {}
    tifffile.imwrite("a.tif", stored.squeeze(), photometric="minisblack", compression="zstd", **how)
    write_picture(read_picture("a.tif"), Path("b.tif"))
    for name in "a.tif", "b.tif":
        picture = read_picture(name)
        assert picture.pixels.dtype == dtype and np.array_equal(picture.pixels, pixels)
        assert not picture.alpha and read_header(name) == (6, 7, channels, dtype)


def test_an_imagej_stack_of_channels():
    stack = np.arange(2 * 5 * 6, dtype=np.uint16).reshape(2, 5, 6)
    tifffile.imwrite("a.tif", stack, imagej=True, metadata={"axes": "CYX"})
    assert np.array_equal(read_picture("a.tif").pixels, stack.transpose(1, 2, 0))


def test_premultiplied_colours_are_restored():
    tifffile.imwrite(
        "a.tif", np.full((2, 2, 4), (50, 20, 10, 51), "u1"), extrasamples=["assocalpha"]
    )
    assert read_picture("a.tif").pixels[0, 0].tolist() == [250, 100, 50, 51]


def test_a_thumbnail_is_no_second_page():
    with tifffile.TiffWriter("a.tif") as tiff:
        tiff.write(photo(9, 13))
        tiff.write(photo(3, 5), subfiletype=1)
    assert np.array_equal(read_picture("a.tif").pixels, photo(9, 13))


@pytest.mark.parametrize("mode", ["YCbCr", "LAB"])
def test_other_colour_spaces_become_rgb(mode):
    Image.fromarray(photo(9, 13)).convert(mode).save("a.tif")
    assert np.abs(read_picture("a.tif").pixels.astype(int) - photo(9, 13)).mean() < 2


def test_nan_is_refused():
    tifffile.imwrite("a.tif", np.full((2, 2), np.nan, "f4"))
    with pytest.raises(UserError, match=r"a\.tif.*NaN"):
        read_picture("a.tif")


def test_a_jpeg_with_zeroed_bytes_is_no_ground_truth():
    Image.fromarray(photo(200, 200)).save(path := Path("a.jpg"), quality=95)
    assert read_picture(path, strict=True).pixels.shape == (200, 200, 3)
    data = path.read_bytes()
    path.write_bytes(data[:4096] + bytes(4096) + data[8192:])
    with pytest.raises(UserError, match=r"a\.jpg.*Corrupt"):
        read_picture(path, strict=True)


@pytest.mark.parametrize(
    ("values", "dtype", "levels"),
    [
        ([0, 9], "u1", (0, 255)),
        ([7, 3000], "u2", (0, 4095)),
        ([0, 4096], "u2", (0, 16383)),
        ([0, 40000], "u2", (0, 65535)),
        ([-1024, 2000], "i2", (-1024, 3071)),
        ([0.25, 0.5], "f4", (0, 1)),
        ([-2, 300], "f4", (-2, 300)),
    ],
)
def test_levels_hold_the_data_and_lose_none_of_it(values, dtype, levels):
    pixels = np.array(values, dtype)
    assert (found := Levels.of([pixels])) == levels
    assert found.from_unit(found.to_unit(pixels), pixels.dtype).tolist() == pytest.approx(values)
