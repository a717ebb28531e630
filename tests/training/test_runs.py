"""One process, in this process."""

import errno
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from basicsr.losses.basic_loss import L1Loss
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from haat_arch import load
from haat_arch.data.bicubic import shrink
from haat_arch.training import logs, loop, steps
from tests.helpers import finish, photo, start, write_rgb
from tests.training.runs import assert_same, figures, log, saved, state, write_test_recipe

MUON = "train:optim_g={type: Muon, lr: 1e-3}"
GAN = (
    "model_type=ESRGANModel",
    "network_d={type: UNetDiscriminatorSN, num_in_ch: 3, num_feat: 4}",
    "train:optim_d={type: Adam, lr: 1e-4}",
    "train:gan_opt={type: GANLoss, gan_type: vanilla, loss_weight: 5e-3}",
)
OTHER_NETWORK = "network_g={type: MSRResNet, num_feat: 4, num_block: 1, upscale: 2}"


@pytest.mark.parametrize("batch", [1, 4, 9])
def test_exactly_total_iter_steps(train, batch):
    train(f"datasets:train:batch_size_per_gpu={batch}", "train:total_iter=5")
    assert len(figures(log(), "l_pix")) == 5
    assert {int(s["step"]) for s in state(step=5)["optimizers"][0]["state"].values()} == {5}


def test_a_slow_first_step_does_not_inflate_the_time_left(train, monkeypatch):
    spent, take_step = [], steps.OurStep.__call__

    def timed_step(*arguments):
        spent.append(10 if spent else 600)
        return take_step(*arguments)

    monkeypatch.setattr(steps.OurStep, "__call__", timed_step)
    monkeypatch.setattr(logs, "time", SimpleNamespace(time=lambda: sum(spent)))
    train("logger:print_freq=2")
    assert re.findall(r"eta: (\S+),", log()) == ["0:00:40", "0:00:20", "0:00:00"]


@pytest.mark.parametrize(
    "extra",
    [(), (MUON, "train:warmup_iter=5", "train:accumulate=2"), GAN, (OTHER_NETWORK,)],
    ids=["adam", "muon", "gan", "other network"],
)
def test_a_resumed_run_is_bit_identical(train, extra):
    train("name=whole", *extra)
    train("train:total_iter=2", *extra)
    train("datasets:train:num_worker_per_gpu=1", *extra, resume=True)
    assert_same(saved(), saved("whole"))
    assert not torch.equal(*(saved(step=n)["params"]["conv_first.weight"] for n in (2, 6)))
    if extra is GAN:
        assert_same(saved(label="d"), saved("whole", label="d"))


def test_resume_takes_the_newest_whole_state(train):
    train("name=whole", "train:total_iter=9")
    train("train:total_iter=9")
    os.truncate("experiments/run/training_states/9.state", 100)
    os.truncate("experiments/run/models/net_g_6.pth", 100)
    train("train:total_iter=9", resume=True)
    assert "Resuming at step 3" in log()
    assert_same(saved(), saved("whole"))


def test_checkpoints_are_never_overwritten(train):
    train()
    before = saved()
    train("manual_seed=1", fails=["already has checkpoints", "--auto_resume"])
    train("path:resume_state=experiments/run/training_states/3.state", fails="would overwrite")
    train("name=fork", "path:resume_state=experiments/run/training_states/3.state")
    assert_same(saved("fork"), before)
    for path in Path("experiments/run/training_states").iterdir():
        path.unlink()
    train("manual_seed=1", resume=True)
    (archived,) = Path("experiments").glob("run_archived_*")
    assert_same(saved(archived.name), before)


def test_edits_take_effect_or_are_refused(train):
    train("train:total_iter=3")
    train("network_g:img_range=2", resume=True, fails="network_g:img_range")
    train("train:optim_g:type=SGD", resume=True, fails="train:optim_g:type")
    train("train:total_iter=2", resume=True, fails="total_iter")
    edits = "train:optim_g:lr=4e-3", "train:scheduler:milestones=[1,2]"
    train(*edits, "datasets:train:batch_size_per_gpu=3", resume=True)
    assert state()["optimizers"][0]["param_groups"][0]["lr"] == pytest.approx(1e-3)
    assert state()["samples"] == 3 * 4 + 3 * 3


def test_a_later_format_is_refused(train):
    train()
    torch.save(state() | {"format": 99}, "experiments/run/training_states/6.state")
    train(resume=True, fails="later release")


def test_warm_up_reaches_the_scheduled_rate(train):
    train("train:warmup_iter=2")
    rates = [float(line.split("lr:(")[1][:9]) for line in log().splitlines() if "lr:(" in line]
    assert rates == [5e-4, 1e-3, 1e-3, 1e-3, 5e-4, 5e-4]


def test_a_full_disk_is_an_error_and_spares_earlier_saves(train, monkeypatch):
    train("train:total_iter=3")
    before = saved()

    def full(descriptor, sync=os.fsync):
        if os.fstat(descriptor).st_size > 10_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    train(resume=True, fails=["net_g_6.pth", "No space left"])
    assert_same(saved(), before)
    assert sorted(os.listdir("experiments/run/models")) == [
        f"net_g_{name}.pth" for name in ("3", "best", "latest")
    ]


@pytest.fixture
def poison(monkeypatch):
    """Make the pixel loss NaN at the calls for which a test's rule says so."""

    def install(rule):
        calls, forward = iter(range(1, 99)), L1Loss.forward
        monkeypatch.setattr(
            L1Loss, "forward", lambda *x: forward(*x) * (torch.nan if rule(next(calls)) else 1)
        )

    return install


@pytest.mark.parametrize("extra", [(), GAN], ids=["SRModel", "ESRGANModel"])
def test_a_non_finite_step_changes_nothing(train, poison, extra):
    poison(lambda call: call == 2)
    train("logger:save_checkpoint_freq=1", "train:total_iter=3", *extra)
    assert_same(saved(step=1), saved(step=2))
    assert all(weight.isfinite().all() for weight in saved()["params_ema"].values())
    assert "Step 2 was skipped" in log()


def test_repeated_non_finite_steps_stop_the_run(train, poison):
    poison(lambda call: call > 3)
    train("train:max_bad_steps=2", fails="2 steps in a row")
    assert not Path("experiments/run/models/net_g_latest.pth").exists()


def test_the_best_survives_resumes_and_pruning(train, monkeypatch):
    scores = {1: 20.0, 2: 30.0, 3: 10.0, 4: 25.0, 5: 29.0, 6: float("nan")}
    monkeypatch.setattr(loop, "validate", lambda model, data, step, *_: {"psnr": scores[step]})
    settings = "val:val_freq=1", "logger:save_checkpoint_freq=1", "logger:keep_checkpoints=2"
    train(*settings, "train:total_iter=3")
    second = saved(step=2)
    train(*settings, resume=True)
    best = saved(step="best")
    assert best.pop("best")["iter"] == 2
    assert_same(best, second)
    assert sorted(os.listdir("experiments/run/training_states")) == ["5.state", "6.state"]
    assert len(os.listdir("experiments/run/models")) == 4


def test_accumulation_equals_a_larger_batch(train):
    plain = "network_g:drop_path_rate=0", "train:optim_g={type: SGD, lr: 0.1}"
    train("name=whole", *plain)
    train(*plain, "datasets:train:batch_size_per_gpu=2", "train:accumulate=2")
    torch.testing.assert_close(saved(), saved("whole"))


def test_clipping_and_the_ema(train):
    settings = "train:optim_g={type: SGD, lr: 1}", "train:grad_clip=0.01", "train:total_iter=2"
    train(*settings, "logger:save_checkpoint_freq=1")
    one, two = saved(step=1), saved(step=2)
    moved = torch.cat([(two["params"][k] - v).flatten() for k, v in one["params"].items()])
    assert moved.norm() == pytest.approx(0.01, rel=1e-3)
    wanted = {k: 0.9 * v + 0.1 * two["params"][k] for k, v in one["params_ema"].items()}
    torch.testing.assert_close(two["params_ema"], wanted, atol=2e-7, rtol=1e-6)


def test_one_channel(train):
    train("network_g:in_chans=1")
    assert load("experiments/run/models/net_g_latest.pth").in_chans == 1


def test_tensorboard_gets_loss_scores_and_pictures(train):
    train("name=debugging", "logger:use_tb_logger=true", "val:save_img=true")
    tags = EventAccumulator("tb_logger/debugging").Reload().Tags()
    assert {"losses/l_pix", "metrics/val/psnr"} <= set(tags["scalars"]) and tags["images"]
    assert Path("experiments/debugging/visualization/2/2_6.png").exists()


def test_testing_scores_the_ema_weights(train, haat):
    train()
    haat("test", "-opt", write_test_recipe(None), fails="pretrain_network_g")
    recipe = write_test_recipe("experiments/run/models/net_g_latest.pth")
    haat("test", "-opt", recipe, "--force_yml", "val:save_img=true")
    haat("test", "-opt", recipe, "--force_yml", "name=raw", "path:param_key_g=params")
    (ema,), (raw,) = (figures(log(name, "results"), "psnr") for name in ("run", "raw"))
    assert ema == figures(log(), "psnr")[-1] != raw
    assert len(os.listdir("results/run/visualization/val")) == 3
    haat("test", "-opt", recipe, "--force_yml", "network_g:bicubic_skip=true", fails="bicubic_skip")


def test_a_diverged_run_keeps_its_last_good_state(train):
    settings = "logger:save_checkpoint_freq=1", "logger:keep_checkpoints=2"
    train(*settings, "train:total_iter=3")
    good = saved(step=3)
    train(*settings, "train:optim_g:lr=1e8", "train:total_iter=30", resume=True, fails="3.state")
    assert_same(saved(step=3), good)


def test_the_best_is_the_best_on_the_present_images(train):
    train("train:total_iter=3")
    noise = photo(24, 28) ^ photo(24, 28, 5)
    write_rgb(Path("val/hr/0.png"), noise)
    write_rgb(Path("val/lr/0.png"), shrink(noise, 2))
    train("train:optim_g:lr=0", resume=True)
    now = figures(log(), "psnr")
    assert saved(step="best")["best"]["value"] == pytest.approx(max(now[1:]), abs=1e-4) != now[0]
    assert Path("experiments/run/models/net_g_best_at3.pth").exists()


def test_a_lower_niqe_is_better(train, monkeypatch):
    scores = {3: 5.0, 6: 9.0}
    monkeypatch.setattr(loop, "validate", lambda model, data, step, *_: {"niqe": scores[step]})
    train("val:metrics={niqe: {type: calculate_niqe, crop_border: 2}}")
    assert saved(step="best")["best"]["iter"] == 3


def test_auto_resume_passes_over_a_zeroed_page(train):
    train()
    file = Path("experiments/run/models/net_g_6.pth")
    data = file.read_bytes()
    at = data.index(saved(step=6)["params"]["upsampler.2.weight"].numpy().tobytes())
    file.write_bytes(data[:at] + bytes(4096) + data[at + 4096 :])
    train(resume=True)
    assert "Resuming at step 3" in log() and "checksum" in log()


def test_a_named_state_is_not_passed_over_in_silence(train):
    train("name=first")
    named = "path:resume_state=experiments/first/training_states/3.state"
    train("name=first", named, resume=True, fails=["3.state", "6.state"])
    train(named, "train:total_iter=4", resume=True)
    train(named, resume=True)
    assert "newer than path:resume_state" in log()
    assert_same(saved(), saved("first"))


def test_defaults_may_be_written_out_and_the_saved_recipe_runs_again(train, haat):
    train("train:total_iter=3", "manual_seed=~")
    (written,) = Path("experiments/run").glob("*.yml")
    haat("train", "-opt", written, "--force_yml", "name=again")
    assert_same(saved("again"), saved())
    train("train:optim_g:amsgrad=true", resume=True, fails="amsgrad")
    defaults = "network_g:in_chans=3", "network_g:branches=[grid, window, shifted, channel]"
    train(*defaults, resume=True)
    assert "WARNING" not in log("again") + log()


def test_a_disk_that_fills_ends_in_one_clear_error(recipe):
    script = """
import resource, signal, sys
from haat_arch.cli import main
from haat_arch.training.loop import Trainer
take = Trainer.take_step
def fill(trainer, *arguments):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, -1))
    take(trainer, *arguments)
Trainer.take_step = fill
sys.exit(main())"""
    flags = "--force_yml", "logger:use_tb_logger=true", "val:val_freq=1"
    output = finish(start("-c", script, "train", "-opt", recipe, *flags), 1)
    assert "cannot write" in output and "Traceback" not in output
