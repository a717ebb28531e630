"""The Triton attention: on a GPU if there is one, and otherwise under Triton's interpreter."""

import pytest
import torch

from tests.helpers import ROOT, python

triton = pytest.importorskip("triton")


def test_values_and_gradients_match_the_plain_path():
    interpret = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
    output = python("-m", "benchmarks.check", "--opt-in", cwd=ROOT, env=interpret)
    assert output.count("ok ") >= 5 and "FAILED" not in output


@pytest.mark.parametrize(
    "name", ["forward", "backward_kv", "backward_q", "backward_bias", "backward_small"]
)
@pytest.mark.parametrize(("capability", "dtype", "size"), [(90, "bf16", 2), (86, "fp32", 4)])
def test_compiles_within_a_consumer_cards_memory(
    name, capability, dtype, size, monkeypatch, tmp_path
):
    from triton.backends.compiler import GPUTarget

    from haat_arch.kernels import attention, programs

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    program, fixed = getattr(programs, name), attention.constants(256, 128, size, True)
    strides = {"g": 256 * 768, "a": 128, "n": 768}
    fixed |= {f"{x}_{axis}": step for x in "qkv" for axis, step in strides.items()} | {"heads": 2}
    types = dict.fromkeys(["q", "k", "v", "bias", "out", "d_out", "dq", "dk", "dv"], f"*{dtype}")
    types |= dict.fromkeys(["log_sum", "delta", "d_bias"], "*fp32")
    types |= {"pieces": "*i32", "penalty": "fp32", "scale": "fp32"}
    types |= dict.fromkeys(fixed, "constexpr")
    signature = {argument: types.get(argument, "i32") for argument in program.arg_names}
    source = triton.compiler.ASTSource(program, signature, fixed)
    compiled = triton.compile(
        source, target=GPUTarget("cuda", capability, 32), options=attention.LAUNCH
    )
    assert compiled.asm["cubin"] and ("mma" in compiled.asm["ptx"] or dtype == "fp32")
    assert compiled.metadata.shared <= 99 * 1024
