"""Whose step runs, in what precision, on what batch and with which optimiser."""

import os
from pathlib import Path

import pytest
import torch
import yaml
from basicsr.losses.gan_loss import GANLoss
from basicsr.models.sr_model import SRModel
from basicsr.utils.registry import MODEL_REGISTRY

from haat_arch import HAAT
from haat_arch.training import speed, steps
from haat_arch.training.optimizers import build_optimizer
from tests.helpers import ROOT, SMALL, small_net
from tests.training.runs import assert_same, figures, log, saved, state, write_test_recipe
from tests.training.test_runs import GAN, poison  # noqa: F401

PLAIN = "network_g:drop_path_rate=0", "train:optim_g={type: SGD, lr: 0.1}"


class PaddingModel(SRModel):
    """As HAT's and DRCT's model classes, it changes only how pictures are tested."""

    def test(self):
        super().test()


class HalvingModel(SRModel):
    def optimize_parameters(self, current_iter):
        self.optimizer_g.zero_grad()
        loss = self.cri_pix(self.net_g(self.lq), self.gt) / 2
        loss.backward()
        self.optimizer_g.step()
        self.log_dict = {"l_half": loss.item()}
        self.model_ema(self.ema_decay)


@pytest.fixture(autouse=True)
def _models(monkeypatch):
    for model in PaddingModel, HalvingModel:
        monkeypatch.setitem(MODEL_REGISTRY._obj_map, model.__name__, model)


def test_a_subclass_keeps_our_step(train):
    settings = "train:bf16=true", "train:batch=8"
    train("name=plain", *settings)
    train("model_type=PaddingModel", *settings)
    assert_same(saved(), saved("plain"))
    assert "PaddingModel has the usual step" in log() and "as 2 x 4" in log()


def test_a_step_of_its_own_runs_and_accumulates(train):
    train("name=plain", *PLAIN, "train:optim_g:lr=0.05")
    train("model_type=HalvingModel", *PLAIN, "train:batch=4", "datasets:train:batch_size_per_gpu=2")
    torch.testing.assert_close(saved(), saved("plain"))
    assert "HalvingModel has a step of its own" in log() and len(figures(log(), "l_half")) == 6


def test_a_batch_that_does_not_divide_gives_the_choices(train):
    train("train:batch=6", fails=["1, 2, 3 or 6", "4 or 8"])
    train("train:batch=8", "train:accumulate=3", fails="remove one")


@pytest.mark.parametrize(("extra", "loss"), [((), "l_pix"), (GAN, "l_g_pix")])
def test_bf16_follows_fp32(train, extra, loss):
    train("name=plain", *extra)
    train("train:bf16=true", *extra)
    plain, fast = figures(log("plain"), loss), figures(log(), loss)
    assert fast != plain and fast == pytest.approx(plain, rel=0.02)


def test_nan_in_the_discriminator_alone_moves_nothing(train, monkeypatch):
    calls, forward = iter(range(99)), GANLoss.forward

    def spoiled(loss, *inputs, is_disc):
        factor = torch.nan if is_disc and next(calls) == 2 else 1
        return forward(loss, *inputs, is_disc=is_disc) * factor

    monkeypatch.setattr(GANLoss, "forward", spoiled)
    train(*GAN, "logger:save_checkpoint_freq=1", "train:total_iter=3")
    assert "Step 2 was skipped" in log()
    assert_same(saved(step=1), saved(step=2))
    assert_same(*([o["state"] for o in state(step=n)["optimizers"]] for n in (1, 2)))


def test_a_report_read_a_step_late_gives_the_same_run(train, monkeypatch, poison):  # noqa: F811
    poison(lambda call: call % 6 == 2)
    train("name=plain")
    events, take, read = [], steps.OurStep.__call__, steps.Report.read

    def watched(stepper, batches, step):
        with monkeypatch.context() as patch:
            for name in "item", "tolist", "__bool__", "__float__", "cpu":
                patch.setattr(torch.Tensor, name, lambda _: pytest.fail("the step waits"))
            report = take(stepper, batches, step)
        events.append(report)
        return report

    def noted(report):
        if report.figures is None:
            late.append(len(events) - 1 - events.index(report))
        return read(report)

    late = []
    monkeypatch.setattr(steps, "reads_late", lambda device: True)
    monkeypatch.setattr(steps.OurStep, "__call__", watched)
    monkeypatch.setattr(steps.Report, "read", noted)
    train()
    assert late == [1, 1, 0, 1, 1, 0]  # a save reads what is left
    assert_same(saved()["params"], saved("plain")["params"])
    torch.testing.assert_close(saved(), saved("plain"))
    assert "Step 2 was skipped" in log() and figures(log(), "l_pix") == figures(
        log("plain"), "l_pix"
    )


@pytest.mark.parametrize("bad", [1, 2])
def test_muon_run_ahead_is_undone(train, monkeypatch, poison, bad):  # noqa: F811
    poison(lambda call: call % 6 == bad)
    train("name=plain", "train:optim_g:type=Muon")
    monkeypatch.setattr(steps, "reads_late", lambda device: True)
    train("train:optim_g:type=Muon")
    assert f"Step {bad} was skipped" in log()
    assert_same(saved(), saved("plain"))
    assert_same(*(state(name)["optimizers"][0]["state"] for name in ("run", "plain")))


def test_blocks_share_their_compiled_code(train, monkeypatch):
    graphs, compile_blocks = [], speed.compile_blocks

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(
        speed, "compile_blocks", lambda net, _: compile_blocks(net, backend=backend, fullgraph=True)
    )
    settings = "network_g:num_groups=5", "train:total_iter=2", "train:ema_decay=0"
    train("name=plain", *settings)
    train(*settings, "train:compile=true")
    assert figures(log(), "l_pix") == pytest.approx(figures(log("plain"), "l_pix"), rel=1e-4)
    assert 2 <= len(graphs) <= 4  # the HGAB, and the SDRCB without, with one and with any drop rate
    assert "Compiling" in log() and saved()["params"].keys() == saved("plain")["params"].keys()


def test_a_step_too_large_for_the_memory_is_recomputed(train, monkeypatch):
    train("name=plain")
    monkeypatch.setattr(speed, "free_memory", lambda _: 1000)
    train()
    assert "recomputed" in log() and "recomputed" not in log("plain")
    assert_same(saved(), saved("plain"))


@pytest.mark.parametrize(
    ("name", "memory"),
    [
        ("AdamW", {"step", "exp_avg", "exp_avg_sq"}),
        ("RMSprop", {"step", "square_avg"}),
        ("lion", {"exp_avg"}),
        ("AdaBelief", {"step", "exp_avg", "exp_avg_var"}),
    ],
)
def test_optimisers_by_name(train, name, memory):
    train(f"train:optim_g:type={name}")
    assert state()["optimizers"][0]["state"][0].keys() == memory


def test_muon_takes_the_inner_matrices_whatever_the_order():
    net = HAAT(2, **SMALL)
    net.added_last = torch.nn.Linear(3, 3)
    names = {weight: name for name, weight in net.named_parameters()}
    inner, rest = build_optimizer("Muon", net.parameters(), [net], lr=1).param_groups
    matrices = {name for weight, name in names.items() if weight.ndim > 1 and "table" not in name}
    assert {names[p] for p in inner["params"]} == matrices - {
        "conv_first.weight",
        "upsampler.4.weight",
    }
    assert len(inner["params"]) + len(rest["params"]) == len(names) and rest["use_fallback"]


def as_hat_writes_it(name, model):
    """Our real-world recipe, with the class names and the habits of HAT's and DRCT's files."""
    opt = yaml.safe_load((ROOT / "options" / f"{name}.yml").read_text())
    Path("list.txt").write_text("".join(f"{n}.png (20,24,3)\n" for n in range(7)))
    opt.update(name="run", model_type=model, gt_size=32, queue_size=2)
    opt["network_g"] = {"type": "HAAT", **SMALL}
    if "network_d" in opt:
        opt["network_d"]["num_feat"] = 4
    opt["datasets"]["train"].update(dataroot_gt="train/hr", meta_info_file="list.txt", gt_size=256)
    opt["datasets"]["train"].update(io_backend={"type": "disk"}, batch_size_per_gpu=1)
    opt["datasets"]["train"].update(use_shuffle=True, prefetch_mode=None, num_worker_per_gpu=0)
    opt["datasets"]["val"] = {"type": "SingleImageDataset", "dataroot_lq": "val/lr"}
    opt["datasets"]["val"]["io_backend"] = {"type": "disk"}
    opt["val"] = {"save_img": True}
    opt["path"].update(pretrain_network_g=None, pretrain_network_d=None)
    opt["train"].update(
        optim_d=opt["train"]["optim_g"], perceptual_opt=None, batch=None, total_iter=4
    )
    opt["logger"].update(use_tb_logger=False, wandb={"project": None, "resume_id": None})
    Path("recipe.yml").write_text(yaml.safe_dump(opt))


@pytest.mark.parametrize(
    ("name", "model"),
    [("train_Real_HAAT_SRx4", "RealHATMSEModel"), ("train_Real_HAAT_GAN_SRx4", "RealDRCTGANModel")],
)
def test_real_world_models_train_on_a_cpu_and_resume_exactly(train, name, model):
    as_hat_writes_it(name, model)
    train("name=whole")
    train("train:total_iter=2")
    train(resume=True)
    assert_same(saved(), saved("whole"))
    assert "WARNING" not in log() and len(os.listdir("experiments/run/visualization")) == 3


def test_drcts_network_keys_are_translated(train):
    network = (
        "{type: HAAT, img_size: 64, compress_ratio: 3, depths: [6, 6], num_heads: [6, 6], gc: 8}"
    )
    advice = [
        "compress_ratio: remove",
        "img_size: remove",
        "num_groups: 2",
        "num_heads: 6",
        "growth: 8",
    ]
    assert "mlp_ratio" not in train("model_type=DRCTModel", f"network_g={network}", fails=advice)


def test_hats_tiles(haat, recipe):
    torch.save(small_net(num_groups=2, hgab=False).state_dict(), "net.pth")
    test = "test", "-opt", write_test_recipe("net.pth", model_type="HATModel", num_gpu=1)
    for name, tile in (
        ("whole", "~"),
        ("wide", "{tile_size: 4, tile_pad: 16}"),
        ("tight", "{tile_size: 4, tile_pad: 0}"),
    ):
        haat(*test, "--force_yml", "network_g:hgab=false", f"name={name}", f"tile={tile}")
    whole, wide, tight = (
        figures(log(name, "results"), "psnr") for name in ("whole", "wide", "tight")
    )
    assert whole == wide != tight


def test_linear_weights_cast_together_give_autocasts_gradients(monkeypatch):
    monkeypatch.setattr("haat_arch.tuning.DenseLayer", ())  # leaves the norms to autocast
    x, gradients = torch.rand(2, 3, 9, 9), []
    for together in False, True:
        net = small_net().train()
        speed.use_bf16(net, torch.device("cpu"), cast_together=together)
        net(x).square().mean().backward()
        gradients.append([weight.grad for weight in net.parameters()])
    assert_same(*gradients)


def test_weights_cast_together_are_as_accurate_as_autocast():
    torch.manual_seed(0)
    x, gradients, casts, dtypes = torch.rand(2, 3, 9, 9), {}, {}, []
    for way in "fp32", "autocast", "together":
        net = small_net().train()
        net.unused = torch.nn.Linear(2, 2)
        for norm in net.norm_first, net.groups[0].sdrcb.layers[0].norm1:
            norm.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
        if way != "fp32":
            speed.use_bf16(net, torch.device("cpu"), cast_together=way == "together")
        with torch.profiler.profile() as profile:
            net(x).square().mean().backward()
        casts[way] = sum(event.name == "ToCopyBackward0" for event in profile.events())
        assert net.unused.weight.grad is None
        del net.unused
        gradients[way] = [weight.grad for weight in net.parameters()]

    def errors(way):
        pairs = zip(gradients[way], gradients["fp32"], strict=True)
        return torch.stack([(got - exact).norm() / exact.norm() for got, exact in pairs])

    assert errors("together").mean() <= 1.5 * errors("autocast").mean()
    assert errors("together").max() <= 2 * errors("autocast").max()
    assert dtypes[-2:] == [torch.float32, torch.bfloat16]
    assert casts["together"] <= casts["autocast"] - 80
