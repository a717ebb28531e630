import os
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, PngImagePlugin

from haat_arch import HAAT, upscale
from haat_arch.data.picture import Picture
from haat_arch.data.reading import read_picture
from haat_arch.data.writing import write_picture
from haat_arch.errors import UserError
from haat_arch.inference import batch, memory, tiles, upscaler
from tests.data.test_images import ICC
from tests.helpers import SMALL, photo, psnr, python, read_rgb, small_drct, small_net, write_rgb


def bicubic_net(**settings):
    return HAAT(2, **SMALL | settings, bicubic_skip=True)


@pytest.fixture
def run(haat):
    torch.save(small_net().state_dict(), "net.pth")
    return lambda *arguments, **how: haat("upscale", "--model", "net.pth", *arguments, **how)


def test_it_is_the_network_rounded():
    net, image = small_net(num_groups=2).train(), photo(9, 14)
    got = upscale(image[::-1], net, precision="fp32")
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
    "array", [np.zeros((4, 4), bool), np.zeros((3, 9, 9), "u1"), np.zeros((0, 4), "u1"), [1]]
)
def test_other_arrays_are_refused(array):
    with pytest.raises(UserError, match="expected"):
        upscale(array, bicubic_net())


@pytest.mark.parametrize("seed", range(20))
def test_tiles_are_aligned_and_cover_everything(seed):
    pick = random.Random(seed)
    unit, length = pick.choice([4, 24, 64]), pick.randrange(1, 700)
    covered = np.zeros(length * 2)
    for span in tiles.spans(length, unit * pick.randrange(1, 5), tiles.round_up(32, unit)):
        weights = span.weights(2)
        place = covered[span.start * 2 :][: len(weights)]
        place += (1 - place) * weights
        assert span.start % unit == 0
    assert np.allclose(covered, 1)


def test_tiles_equal_the_whole_where_the_network_is_local():
    net, image = small_net(hgab=False), photo(150, 201)
    tiled, whole = (upscale(image, net, tile=tile, precision="fp32") for tile in (50, None))
    assert np.abs(tiled.astype(int) - whole).max() <= 1


def test_a_large_picture_gets_the_same_tiles_whatever_the_memory(monkeypatch):
    monkeypatch.setattr(memory, "CPU_PIXELS", 150 * 150)
    chosen = []
    for free, whole in (2**31, False), (2**36, False), (2**31, True):
        monkeypatch.setattr(upscaler, "free_memory", lambda _, free=free: free)
        notes = Notes()
        upscaler.Upscaler(small_net(), whole=whole).picture(
            Picture(photo(200, 200)), listener=notes
        )
        chosen.append(notes.tiles)
    assert chosen == [[112], [112], []]


@pytest.mark.parametrize("edited", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_tiles_run_side_by_side_and_come_out_as_in_turn(precision, edited):
    net, image, calls = small_net(), photo(76, 80), []
    if edited:
        net.groups[0].sdrcb.layers[4].mlp.act = torch.nn.Mish()
    in_turn = upscale(image, net, tile=40, precision=precision)

    def watch(*_):
        state = torch.get_num_threads(), torch.is_autocast_enabled("cpu"), torch.is_grad_enabled()
        calls.append((threading.get_ident(), state))

    net.register_forward_pre_hook(watch)
    torch.set_num_threads(2)
    try:
        got = upscale(image, net, tile=40, precision=precision)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    states = [state for _, state in set(calls)]
    bf16 = precision == "bf16"
    assert states == ([(2, bf16, False)] if edited else [(1, bf16, False)] * 2)
    assert np.abs(got.astype(int) - in_turn).max() <= 1


def test_a_failed_tile_leaves_no_thread_behind():
    net, running = small_net(), threading.active_count()
    net.conv_first.bias.data[0] = torch.nan
    torch.set_num_threads(2)
    try:
        with pytest.raises(UserError, match="not finite"):
            upscale(photo(130, 130), net, tile=40)
        assert (torch.get_num_threads(), threading.active_count()) == (2, running)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(("ceiling", "precision"), [("AVX2", "fp32"), ("ALL", "bf16")])
def test_auto_takes_bf16_where_the_cpu_has_it(monkeypatch, ceiling, precision):
    net, image = small_net(), photo(9, 9, 1)
    wanted = upscale(image, net, precision=precision)  # first, as oneDNN reads the variable once
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", ceiling)
    assert np.array_equal(upscale(image, net), wanted)
    deep = image * np.uint16(257)
    assert np.array_equal(upscale(deep, net), upscale(deep, net, precision="fp32"))


class Notes(upscaler.Listener):
    def __init__(self):
        self.tiles, self.done = [], 0

    def tiled(self, count, tile):
        self.tiles.append(tile)

    def advanced(self, share):
        self.done += share


def test_the_estimate_of_memory_is_a_close_bound():
    net = small_net(embed_dim=48, growth=16, window_size=8, upsampler="pixelshuffledirect")
    small, large = (memory.peak_bytes(net, side, 256) for side in (192, 384))
    assert 0.6 < (large - small) / (192 * 256) / memory.bytes_per_pixel(net) <= 1


@pytest.mark.parametrize("edited", [False, True])
def test_tiles_keep_within_the_free_memory(monkeypatch, edited):
    net, notes, room = small_net(), Notes(), 12_000_000
    if edited:
        net.groups[0].sdrcb.layers[4].mlp.act = torch.nn.Mish()
    monkeypatch.setattr(memory, "WORKSPACE", 0)
    monkeypatch.setattr("haat_arch.haat_arch.chunk_size", lambda numbers, _: 2**13 // numbers + 1)
    monkeypatch.setattr(upscaler, "free_memory", lambda _: room * (1 + 2 * edited))
    upscaler.Upscaler(net).picture(Picture(photo(200, 200)), listener=notes)
    side = notes.tiles[0] + tiles.overlap(net)
    assert notes.done == pytest.approx(1) and len(notes.tiles) == 1
    assert memory.peak_bytes(net, side, side) < room * (1 + 2 * edited) * 1.5


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("can't allocate memory")])
def test_running_out_of_memory_halves_the_tiles(error):
    def limit(_, inputs):
        if inputs[0].shape[2] > 130:
            raise error

    net, notes, image = small_net(hgab=False), Notes(), photo(200, 200)
    wanted = upscale(image, net, precision="fp32")
    net.register_forward_pre_hook(limit)
    got = upscaler.Upscaler(net, precision="fp32").picture(Picture(image), listener=notes).pixels
    assert notes.tiles == [100, 48] and np.abs(got.astype(int) - wanted).max() <= 1
    with pytest.raises(UserError, match="out of memory"):
        upscale(image, net, tile=100)


def test_a_limit_on_the_process_counts_as_the_free_memory():
    script = """
import resource, psutil, torch, haat_arch.devices as d
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 10**8, -1))
print(d.free_memory(torch.device("cpu")))"""
    assert 9e7 < int(python("-c", script).split()[-1]) <= 1e8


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
    write_picture(Picture(pixels, ICC, alpha=True), Path("a.tif"))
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


def test_many_small_pictures_run_side_by_side_and_come_out_as_alone(run, monkeypatch):
    for n in range(20):
        write_rgb(Path(f"in/{n}.png"), photo(28 - n, 9 + n % 7, n))
    write_rgb(Path("in/large.png"), photo(40, 30))
    Path("in/cut.png").write_bytes(Path("in/0.png").read_bytes()[:-200])
    monkeypatch.setattr(batch, "SMALL", 1000)
    threads, enlarge = {}, upscaler.Upscaler.enlarge

    def watched(self, pixels, *more, **keywords):
        threads[len(pixels)] = threading.get_ident(), torch.get_num_threads()
        return enlarge(self, pixels, *more, **keywords)

    monkeypatch.setattr(upscaler.Upscaler, "enlarge", watched)
    torch.set_num_threads(2)
    try:
        run("in", "--precision", "fp32", fails=["cut.png", "1 of 22"])
    finally:
        torch.set_num_threads(1)
    assert threads.pop(40) == (threading.get_ident(), 2)
    assert [count for _, count in set(threads.values())] == [1, 1]
    for name in *range(20), "large":
        alone = upscale(read_rgb(f"in/{name}.png"), "net.pth", precision="fp32")
        assert np.abs(read_rgb(f"upscaled/{name}.png").astype(int) - alone).max() <= 1


def test_nothing_is_overwritten_unasked(run):
    before = write_rgb(Path("a.png"), photo(4, 4)).read_bytes()
    Path("b.png").write_text("mine")
    run("a.png", "-o", "b.png", "--overwrite", fails="not written by haat upscale")
    run("a.png", "-o", ".", "--overwrite", fails="replace the input")
    assert Path("a.png").read_bytes() == before and Path("b.png").read_text() == "mine"
    write_rgb(Path("album/1.png"), photo(4, 4))
    mine = write_rgb(Path("album/best/1.png"), photo(5, 5)).read_bytes()
    run("album", "-o", "album/best", "--overwrite", fails="album/best/1.png")
    run("album", "-o", "album", "--format", "jpg", fails="among the inputs")
    assert Path("album/best/1.png").read_bytes() == mine


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp", ".tif", ".bmp"])
def test_our_output_is_replaced_until_someone_edits_it(run, suffix):
    run(write_rgb(Path("a.png"), photo(9, 9)), "-o", out := f"b{suffix}")
    write_rgb(Path("a.png"), photo(8, 8))
    run("a.png", "-o", out, fails="pass --overwrite")
    run("a.png", "-o", out, "--overwrite")
    with Image.open(out) as image:
        assert image.size == (16, 16)
        kept = {key: image.info[key] for key in ("comment", "xmp") if key in image.info}
        image.resize((30, 30)).save(out, **kept)
    run("a.png", "-o", out, "--overwrite", fails="not written by")


def test_an_interrupted_batch_can_be_run_again(run):
    for seed in range(3):
        write_rgb(Path(f"in/{seed}.png"), photo(4, 4, seed))
    run("in")
    os.remove("upscaled/2.png")
    written = os.stat("upscaled/0.png").st_mtime_ns
    assert "Wrote 1 pictures to upscaled; 2 were there already" in run("in")
    assert os.stat("upscaled/0.png").st_mtime_ns == written and len(os.listdir("upscaled")) == 3
    torch.save(small_net(seed=1).state_dict(), "net.pth")
    run("in", fails="3 of 3")


def test_a_link_to_itself_is_one_bad_file(run):
    write_rgb(Path("in/a.png"), photo(4, 4))
    os.symlink("loop.png", "in/loop.png")
    run("in", fails=["loop.png", "1 of 2"])


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".bmp"])
def test_it_prints_at_the_same_size(run, suffix):
    Image.fromarray(photo(4, 4)).save(f"a{suffix}", dpi=(300, 150))
    run(f"a{suffix}", "-o", f"b{suffix}")
    assert Image.open(f"b{suffix}").info["dpi"] == pytest.approx((600, 300), abs=0.1)


@pytest.mark.parametrize(
    ("name", "body", "is_srgb"),
    [
        (b"gAMA", b"\0\1\x86\xa0", False),
        (b"cICP", b"\x0c\x0d\0\1", False),
        (b"gAMA", b"\0\0\xb1\x8f", True),
    ],
)
def test_colour_tags_are_kept_or_the_format_is_refused(run, name, body, is_srgb):
    tags = PngImagePlugin.PngInfo()
    tags.add(name, body)
    Image.fromarray(photo(4, 4)).save("a.png", pnginfo=tags)
    run("a.png")
    assert name + body in Path("upscaled/a.png").read_bytes()
    run("a.png", "-o", "b.jpg", fails=None if is_srgb else "colour tags")


@pytest.mark.parametrize(("channels", "kind"), [(2, "minisblack"), (4, "rgb"), (5, "minisblack")])
def test_a_further_band_is_no_transparency(run, channels, kind):
    pixels = np.dstack([photo(6, 7), photo(6, 7, 1)])[..., :channels]
    pixels[:3, :, -1] = 0
    extra = ["unspecified"] * (channels - (3 if kind == "rgb" else 1))
    tifffile.imwrite("a.tif", pixels, photometric=kind, planarconfig="contig", extrasamples=extra)
    run("a.tif")
    got, first = read_picture("upscaled/a.tiff"), np.s_[..., :3] if kind == "rgb" else np.s_[..., 0]
    assert not got.alpha and np.array_equal(got.pixels[first], upscale(pixels[first], "net.pth"))
    assert np.array_equal(got.pixels[..., -1], upscale(pixels[..., -1], "net.pth"))


def test_deep_data_meets_the_network_at_its_own_levels():
    unit = photo(9, 14, 1) / np.float32(255)
    unit[0, 0] = 0, 1, 1
    wanted = upscale(unit, "tiny-x2")
    assert wanted.dtype == np.float32 and len(np.unique(wanted)) > 1000
    for dtype, low, peak in ("u2", 0, 4095), ("i2", -1024, 4095), ("f4", 0, 3000):
        got = upscale((low + np.rint(unit * peak)).astype(dtype), "tiny-x2")
        assert got.dtype == dtype and np.abs(((got - low) / peak).clip(0, 1) - wanted).max() < 2e-3
    assert not np.array_equal(*(upscale((unit * 999).astype("u2"), peak=p) for p in (None, 65535)))


@pytest.mark.parametrize("scale", [1.5, 2.5, 6])
def test_any_factor_and_pillow_images(scale):
    image = Image.fromarray(photo(20, 30)).convert("RGBA")
    got, plain = upscale(image, scale=scale), image.resize((int(30 * scale), int(20 * scale)))
    assert (got.mode, got.size) == ("RGBA", plain.size)
    assert 24 < psnr(np.asarray(got), np.asarray(plain)) < 60


def test_the_callers_precision_setting_is_no_obstacle():
    script = """
import torch, numpy, haat_arch
torch.backends.fp32_precision = "tf32"
big = haat_arch.upscale(numpy.zeros((2, 3), "u1"))
print(big.shape, torch.backends.cuda.matmul.fp32_precision)"""
    assert python("-c", script).endswith("(8, 12) tf32\n")


def test_overflow_is_an_error_not_a_black_picture(run):
    state = small_net().state_dict()
    torch.save(state | {"conv_first.weight": state["conv_first.weight"] * 1e38}, "net.pth")
    run(write_rgb(Path("a.png"), photo(4, 4)), fails=["a.png", "not finite"])
    assert not Path("upscaled").exists()


def test_drct_and_wrong_arguments(run):
    torch.save({"params": small_drct(3).state_dict()}, "net.pth")
    run(write_rgb(Path("a.png"), photo(5, 4)), "--format", "bmp")
    assert read_rgb("upscaled/a.bmp").shape == (15, 12, 3)
    run("a.png", "--scale", 0.5, fails="above 1")
    run("a.png", "--device", "abacus", fails="abacus")


def test_a_huge_grid_region_is_refused():
    with pytest.raises(UserError, match="the limit is 192"):
        upscale(photo(200, 200), small_net(grid_region=4096))
