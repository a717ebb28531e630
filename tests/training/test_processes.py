"""Real processes: signals, kills and two ranks on loopback."""

import os
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest
import torch

from tests.helpers import finish, python, start
from tests.training.runs import assert_same, figures, log, saved, state

TRAIN = "train", "-opt", "recipe.yml"
PLAIN = "network_g:drop_path_rate=0", "train:optim_g={type: SGD, lr: 0.1}"
HALF, ENDLESS = "datasets:train:batch_size_per_gpu=2", "train:total_iter=100000"
WORKER = "datasets:train:num_worker_per_gpu=1"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*arguments, port=None):
    meeting = "--master-addr=127.0.0.1", f"--master-port={port or free_port()}"
    return start("-m", "torch.distributed.run", *meeting, *arguments)


def wait_for_step(process, step):
    lines = []
    for line in process.stdout:
        lines.append(line)
        if f"iter:{step:8d}," in line:
            return
    pytest.fail("".join(lines))


def last_step():
    return max(int(path.stem) for path in Path("experiments/run/training_states").glob("*.state"))


@pytest.mark.parametrize("dies_before", ["net_g_3.pth", "6.state"])
def test_a_kill_in_mid_save(train, dies_before):
    killer = f"""
import os, pathlib, signal
from haat_arch.cli import main
replace = pathlib.Path.replace
def die(old, new):
    if new.name == {dies_before!r}:
        os.truncate(old, 999)
        os.kill(os.getpid(), signal.SIGKILL)
    replace(old, new)
pathlib.Path.replace = die
main({list(TRAIN)})"""
    finish(start("-c", killer), -signal.SIGKILL)
    train(resume=True)
    train("name=whole")
    assert_same(saved(), saved("whole"))
    assert not list(Path("experiments/run").glob("*/.*"))


@pytest.mark.parametrize("kind", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_group_saves_and_stops(train, kind):
    process = start(
        "-m", "haat_arch", *TRAIN, "--force_yml", ENDLESS, WORKER, start_new_session=True
    )
    wait_for_step(process, 2)
    train(fails="in use by another process")
    os.killpg(process.pid, kind)
    output = finish(process, 128 + kind)
    assert "Traceback" not in output and f"saved at step {last_step()}" in output
    total = f"train:total_iter={last_step() + 2}"
    train(total, resume=True)
    train(total, "name=whole")
    assert_same(saved(), saved("whole"))


def assert_matches_one_process(train):
    train("name=one", *PLAIN)
    torch.testing.assert_close(saved(), saved("one"))
    assert figures(log(), "psnr") == pytest.approx(figures(log("one"), "psnr"), abs=2e-3)
    assert "2 process(es)" in log()


def test_two_ranks_match_one_at_twice_the_batch(train):
    command = Path(sys.executable).with_name("basicsr")
    finish(
        torchrun("--nproc-per-node=2", "--no-python", command, *TRAIN, "--force_yml", HALF, *PLAIN)
    )
    assert_matches_one_process(train)
    train(*PLAIN, "train:total_iter=7", resume=True)
    assert state(step=7)["samples"] == 28


def test_two_nodes_hold_equal_weights(train):
    Path("spy.py").write_text("""
import os, sys, torch
from haat_arch.cli import main
from haat_arch.training.steps import OurStep
take = OurStep.__call__
def spy(step, *arguments):
    report = take(step, *arguments)
    torch.save([step.model.lq, step.model.net_g.state_dict()], os.environ["RANK"] + ".pt")
    return report
OurStep.__call__ = spy
sys.exit(main())""")
    port, flags = free_port(), ("--launcher", "pytorch", "--force_yml", *PLAIN)
    flags += "datasets:train:batch_size_per_gpu=1", "train:batch=4"
    nodes = [
        torchrun("--nnodes=2", f"--node-rank={n}", "spy.py", *TRAIN, *flags, port=port)
        for n in range(2)
    ]
    for node in nodes:
        finish(node)
    (batch0, weights0), (batch1, weights1) = torch.load("0.pt"), torch.load("1.pt")
    assert not torch.equal(batch0, batch1)
    assert_same(weights0, weights1)
    assert_matches_one_process(train)


def test_slurm_ranks_stop_together_when_one_is_signalled(recipe):
    Path("scontrol").write_text("#!/bin/sh\necho 127.0.0.1\n")
    Path("scontrol").chmod(0o755)
    env = {
        "PATH": f"{os.getcwd()}:{os.environ['PATH']}",
        "SLURM_NTASKS": "2",
        "SLURM_NODELIST": "n",
    }
    flags = "--launcher", "slurm", "--force_yml", ENDLESS, f"dist_params:port={free_port()}"
    tasks = [start("-m", "haat_arch", *TRAIN, *flags, env=env | {"SLURM_PROCID": n}) for n in "01"]
    wait_for_step(tasks[0], 2)
    tasks[1].terminate()
    for task in tasks:
        assert f"saved at step {0}" not in (output := finish(task, 128 + signal.SIGTERM))
        assert f"saved at step {last_step()}" in output


def test_a_rank_that_dies_ends_the_job(recipe):
    job = torchrun("--nproc-per-node=2", "-m", "haat_arch", *TRAIN, "--force_yml", ENDLESS)
    wait_for_step(job, 2)
    psutil.Process(job.pid).children()[-1].kill()
    assert "End of training" not in finish(job, None)


def test_spawned_workers_can_import_basicsr(train):
    spawn = "import haat_arch.training.stream as s; s.START_METHOD = 'spawn'"
    python("-c", f"{spawn}; import haat_arch.cli as c; c.main()", *TRAIN, "--force_yml", WORKER)
    train("name=whole")
    assert_same(saved(), saved("whole"))


def test_the_tensorboard_command_starts():
    assert "2." in python(Path(sys.executable).with_name("tensorboard"), "--version")


TWO_GPUS = (
    "import sys, torch, haat_arch.cli as c; torch.cuda.device_count = lambda: 2; sys.exit(c.main())"
)


def test_several_gpus_get_a_process_each(train):
    """Only the first process sees the two, so the ranks that it starts are real CPU ranks."""
    output = python("-c", TWO_GPUS, *TRAIN, "--force_yml", "num_gpu=auto", "train:batch=4", *PLAIN)
    assert "Starting 2 processes" in output and "Warning" not in output
    assert_matches_one_process(train)


def test_damage_on_another_rank_saves_and_ends_without_a_traceback(recipe):
    for n in range(1, 6):
        os.truncate(f"train/hr/{n}.png", 200)
    settings = (
        "num_gpu=auto",
        "datasets:train:batch_size_per_gpu=1",
        "logger:save_checkpoint_freq=99",
    )
    output = finish(start("-c", TWO_GPUS, *TRAIN, "--force_yml", ENDLESS, *settings), 1)
    assert "training images are unusable" in output and "Traceback" not in output
    assert f"saved at step {last_step()}" in output


def test_hats_launch_line_and_a_launcher_that_is_killed(recipe):
    launcher = "torch.distributed.launch", "--nproc_per_node=2", f"--master_port={free_port()}"
    flags = "--launcher", "pytorch", "--force_yml", ENDLESS
    job = start("-m", *launcher, "-m", "haat_arch", *TRAIN, *flags)
    wait_for_step(job, 2)
    job.kill()
    output = finish(job, -signal.SIGKILL)  # the ranks hold the pipe
    assert f"saved at step {last_step()}" in output


def test_a_killed_loader_worker_saves_and_stops(recipe):
    job = start("-m", "haat_arch", *TRAIN, "--force_yml", ENDLESS, WORKER)
    wait_for_step(job, 2)
    psutil.Process(job.pid).children()[-1].kill()
    output = finish(job, 1)
    assert "data loader failed" in output and "Traceback" not in output
    assert f"saved at step {last_step()}" in output
