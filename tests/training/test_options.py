from pathlib import Path

import pytest

from haat_arch.errors import UserError
from haat_arch.option_file import parse, read_options
from tests.training.runs import assert_same, log, saved


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("train:ema_decy=0.9", ["train:ema_decy", "'ema_decay'"]),
        ("path:pretrain_network_G=x", ["'pretrain_network_g'"]),
        ("val:metrics:psnr:test_y_chanel=true", ["'test_y_channel'"]),
        ("network_g:windowsize=4", ["'window_size'"]),
        ("network_g:window_size=5", ["window_size", "5"]),
        ("network_g:type=HAT", ["not registered", "'HAAT'"]),
        ("network_g:upscale=4", ["network_g:upscale"]),
        ("model_type=SrModl", ["'SRModel'"]),
        ("datasets:val:type=PairedDataset", ["'PairedImageDataset'"]),
        ("train:pixel_opt:type=L1", ["train:pixel_opt:type"]),
        ("train:optim_g:type=Adamm", ["train:optim_g:type", "did you mean"]),
        ("train:optim_g:lr=fast", ["train:optim_g:lr", "'fast'"]),
        ("train:optim_g:betas=[2, 3]", ["beta"]),
        ("train:scheduler={type: CosineAnnealingRestartLR, periods: [2]}", ["periods"]),
        ("train:total_iter=1.5", ["train:total_iter"]),
        ("train:total_iter=~", ["train:total_iter is missing"]),
        ("ema_decay=0.9", ["under 'train:'"]),
        ("datasets:train:gt_size=15", ["gt_size"]),
        ("datasets:train=~", ["datasets:train is missing"]),
        ("datasets:train:io_backend:type=lmbd", ["io_backend:type", "lmdb"]),
        ("name=../elsewhere", ["name"]),
        ("num_gpu=1", ["num_gpu"]),
        ("scale", ["key=value"]),
        ("scale:x=1", ["'scale'"]),
        ("scale=!!python/object/apply:os.getcwd []", ["python/object"]),
    ],
)
def test_mistakes_are_named_before_the_first_step(train, override, words):
    train(override, fails=words)
    assert not list(Path().glob("experiments/*/models"))


def test_other_unknown_keys_get_a_warning(train):
    train("comment=hello", "train:total_iter=1")
    assert "unknown key comment" in log()


def test_overrides_apply_before_seeding(train, recipe):
    train("name=forced", "manual_seed=5", "train:total_iter=1e0")
    recipe.write_text(recipe.read_text().replace("manual_seed: 3", "manual_seed: 5"))
    train("train:total_iter=1")
    assert_same(saved(), saved("forced"))


def test_numbers_and_names_mean_what_they_say():
    text = "{lr: 2e-4, a: [2.5E5, -1, 010, 500_000], b: !!float 1e3, name: 001, c: 2027-01-02}"
    wanted = {"lr": 2e-4, "a": [250000, -1, 10, 500000], "b": 1000, "name": "001"}
    assert parse(text, "text") == {**wanted, "c": "2027-01-02"}


def test_anchors_are_copied():
    options = parse("a: &x {k: {n: 1}, m: 1}\nb: {<<: *x, m: 2}", "text")
    options["a"]["k"]["n"] = 5
    assert options["b"] == {"k": {"n": 1}, "m": 2}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows(encoding):
    Path("a.yml").write_bytes("name: é\r\nscale: 4\r\n".encode(encoding))
    assert read_options(Path("a.yml"), []) == {"name": "é", "scale": 4}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a: 1\nb: 2\na: 3", "line 3: duplicate key 'a'"),
        ("a:\n\tb: 1", "line 2"),
        ("", "key: value"),
        ("a: &a [*a]", "a.yml"),
        ("a: " + "[" * 5000, "a.yml"),
        (BOMB, "more than"),
        ("#" * 300_000, "at most"),
    ],
    ids=range(7),
)
def test_bad_files(text, words):
    Path("a.yml").write_text(text)
    with pytest.raises(UserError, match=words):
        read_options(Path("a.yml"), [])
