import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from haat_arch import HAAT, upscale
from haat_arch.data.images import Picture, read_picture, write_picture
from haat_arch.errors import UserError
from haat_arch.inference import arrays, tiles
from tests.data.test_images import ICC
from tests.helpers import SMALL, photo, read_rgb, small_drct, small_net, write_rgb


def bicubic_net(**settings):
    return HAAT(2, **SMALL | settings, bicubic_skip=True)


@pytest.fixture
def run(haat):
    torch.save(small_net().state_dict(), "net.pth")
    return lambda *arguments, **how: haat("upscale", "--model", "net.pth", *arguments, **how)


def test_it_is_the_network_rounded():
    net, image = small_net(num_groups=2).train(), photo(9, 14)
    got = upscale(image[::-1], net)
    assert net.training
    x = torch.tensor(image[::-1].copy()).permute(2, 0, 1)[None] / 255
    wanted = net.eval()(x)[0].permute(1, 2, 0).clamp(0, 1).detach().numpy() * 255
    assert np.abs(got - wanted).max() < 0.51


@pytest.mark.parametrize("in_chans", [1, 3])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [(), (1,), (2,), (3,), (4,)])
def test_what_goes_in_comes_out(in_chans, dtype, channels):
    colour = np.random.default_rng(0).integers(1, np.iinfo(dtype).max, channels, dtype)
    for height, width in (1, 1), (3, 5):
        got = upscale(np.full((height, width, *channels), colour), bicubic_net(in_chans=in_chans))
        assert got.dtype == dtype and got.shape == (2 * height, 2 * width, *channels)
        assert (got == colour).all()


def test_no_dark_fringe():
    image = np.zeros((16, 16, 4), np.uint8)
    image[4:11, 5:12] = 250, 200, 40, 255
    got = upscale(image, bicubic_net())
    assert (got[got[..., 3] > 0][:, :3] == (250, 200, 40)).all()
    assert got[0, 0, 3] == 0 and got[15, 16, 3] == 255


@pytest.mark.parametrize(
    "array", [np.zeros((4, 4)), np.zeros((3, 9, 9), "u1"), np.zeros((0, 4), "u1"), [1]]
)
def test_other_arrays_are_refused(array):
    with pytest.raises(UserError, match="expected"):
        upscale(array, bicubic_net())


@pytest.mark.parametrize("seed", range(20))
def test_tiles_are_aligned_and_cover_everything(seed):
    pick = random.Random(seed)
    unit, length = pick.choice([4, 24, 64]), pick.randrange(1, 700)
    covered = np.zeros(length * 2)
    for span in tiles.spans(length, unit * pick.randrange(1, 5), unit):
        weights = span.weights(2)
        place = covered[span.start * 2 :][: len(weights)]
        place += (1 - place) * weights
        assert span.start % unit == 0
    assert np.allclose(covered, 1)


def test_tiles_equal_the_whole_where_the_network_is_local():
    net, image = small_net(hgab=False), photo(150, 201)
    assert np.abs(upscale(image, net, tile=50).astype(int) - upscale(image, net)).max() <= 1


def test_tiles_are_chosen_from_the_free_memory(monkeypatch):
    upscaler, said, shares = arrays.Upscaler(small_net()), [], []
    upscaler.notify, upscaler.progress = said.append, shares.append
    upscaler(photo(200, 200))
    assert said == []
    room = (tiles.WORKSPACE + 150 * 150 * tiles.bytes_per_pixel(upscaler.net)) / 0.8
    monkeypatch.setattr(arrays, "free_memory", lambda _: room)
    upscaler(photo(200, 200))
    assert said == ["4 tiles (--tile 80)"] and sum(shares) == pytest.approx(2)


def test_folders_are_mirrored_and_names_kept_apart(run):
    for seed, name in enumerate(["a.png", "a.jpg", "sub/写真 [1].v2.BMP"]):
        write_rgb(Path("in", name), photo(6, 7, seed))
    Path("in/Thumbs.db").touch()
    run("in", "-o", "in/out")
    run("in", "-o", "in/out", "--overwrite")
    written = sorted(str(path.relative_to("in/out")) for path in Path("in/out").rglob("*.*"))
    assert written == ["a_jpg.png", "a_png.png", "sub/写真 [1].v2.png"]
    assert np.array_equal(read_rgb("in/out/a_png.png"), upscale(photo(6, 7), "net.pth"))


def test_depth_alpha_and_profile_survive(run):
    pixels = np.random.default_rng(0).integers(1, 65535, (5, 6, 4), np.uint16)
    write_picture(Picture(pixels, ICC), Path("a.tif"))
    run("a.tif")
    got = read_picture(Path("upscaled/a.png"))
    assert got.icc == ICC and np.array_equal(got.pixels, upscale(pixels, "net.pth"))
    run("a.tif", "-o", "b.jpg", fails="transparency")
    run("a.tif", "-o", "b.webp", fails="16 bits")


def test_one_bad_file_does_not_stop_the_others(run):
    for name in "a.png", "c.png":
        write_rgb(Path("in", name), photo(4, 4))
    Path("in/b.png").write_text("no picture")
    run("in", "missing.png", "-o", "out", fails=["in/b.png", "missing.png", "2 of 4"])
    assert sorted(os.listdir("out")) == ["a.png", "c.png"]


def test_nothing_is_overwritten_unasked(run):
    before = write_rgb(Path("a.png"), photo(4, 4)).read_bytes()
    Path("b.png").write_text("mine")
    run("a.png", "-o", "b.png", fails="--overwrite")
    run("a.png", "-o", ".", "--overwrite", fails="replace the input")
    assert Path("a.png").read_bytes() == before and Path("b.png").read_text() == "mine"
    run("a.png", "-o", "b.png", "--overwrite")
    assert read_rgb("b.png").shape == (8, 8, 3)


def test_overflow_is_an_error_not_a_black_picture(run):
    state = small_net().state_dict()
    torch.save(state | {"conv_first.weight": state["conv_first.weight"] * 1e38}, "net.pth")
    run(write_rgb(Path("a.png"), photo(4, 4)), fails=["a.png", "not finite"])
    assert not Path("upscaled").exists()


def test_drct_and_wrong_arguments(run):
    torch.save({"params": small_drct(3).state_dict()}, "net.pth")
    run(write_rgb(Path("a.png"), photo(5, 4)), "--format", "bmp")
    assert read_rgb("upscaled/a.bmp").shape == (15, 12, 3)
    run("a.png", "--scale", 4, fails="the model is x3")
    run("a.png", "--device", "abacus", fails="abacus")


def test_a_huge_grid_region_is_refused():
    with pytest.raises(UserError, match="the limit is 192"):
        upscale(photo(200, 200), small_net(grid_region=4096))
