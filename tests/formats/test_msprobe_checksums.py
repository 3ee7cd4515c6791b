"""msprobe's dumps with checksums, and with arrays of strings."""

import struct
import zlib
from functools import reduce
from operator import xor

import numpy as np
import pytest
import torch
from torch import nn

import tracemodel
from tests.formats.test_msprobe_reading import FC, forward, tensor, write

X = torch.tensor([0.5, -1.0, 2.0])


def entry(values, mode):
    data = values.numpy().tobytes()
    described = {"type": "torch.Tensor", "dtype": str(values.dtype), "shape": list(values.shape)}
    if mode == "xor":
        words = struct.unpack("<2Q", data.ljust(16, b"\0"))
        return described | {"md5": f"0x{reduce(xor, words):016x}"}
    statistics = {name: getattr(values, name.lower())().item() for name in ("Max", "Min", "Norm")}
    return described | statistics | {"md5": f"{zlib.crc32(data):08x}"}


@pytest.fixture
def dumped(tmp_path):
    """A dump of `Sequential(Tanh(), Softsign())`, whose second layer may err."""

    def dump(name, mode, error=0.0):
        steps = [X, X.tanh(), nn.Softsign()(X.tanh()) + error]
        first, second, third = (entry(values, mode) for values in steps)
        data = {
            "Module.0.Tanh.forward.0": forward(first, second),
            "Module.1.Softsign.forward.0": forward(second, third),
        }
        return write(tmp_path / name, data)

    return dump


def live():
    with tracemodel.trace(include=["0", "1"]) as run:
        nn.Sequential(nn.Tanh(), nn.Softsign())(X)
    return run


def test_xor_checksums_show_a_difference_but_no_agreement(dumped, tmp_path):
    good, bad = dumped("good", "xor"), dumped("bad", "xor", 0.1)
    copies = [
        tracemodel.load(good).save(tmp_path / kind, kind) for kind in ("tracemodel", "msprobe")
    ]
    for reference in good, live(), *copies:
        first = tracemodel.compare(reference, bad).first
        assert first.candidate.path == "1" and "another checksum" in first.message
    with pytest.raises(AssertionError, match="No divergence"):
        tracemodel.compare(good, good).assert_close()
    # They cannot tell whether the difference is within a tolerance.
    tolerant = tracemodel.compare(good, bad, atol=1)
    assert tolerant.first is None
    with pytest.raises(AssertionError):
        tolerant.assert_close()


def test_crc_checksums_prove_agreement_and_leave_rounding_to_the_statistics(dumped):
    good, rounded = dumped("good", "md5"), dumped("rounded", "md5", 1e-7)
    assert "bit for bit" in tracemodel.compare(good, good).verdict
    assert set(tracemodel.compare(good, live()).to_dataframe().max_abs_error) == {0}
    assert tracemodel.compare(good, rounded).first is None
    assert tracemodel.compare(good, rounded, rtol=0, atol=0).first.candidate.path == "1"
    assert tracemodel.compare(good, dumped("other", "xor", 0.1)).first is None


def test_under_xor_a_scalar_is_its_own_checksum(tmp_path):
    given = {"type": "torch.Tensor", "dtype": "torch.int32", "shape": [], "md5": f"0x{'f' * 16}"}
    made = given | {"dtype": "torch.float32", "md5": float("nan")}
    run = tracemodel.load(write(tmp_path, {FC: forward(given, made)}))
    assert run.calls[0].inputs["args.0"].max == -1
    assert run.findings[0].kind == "nonfinite"


@pytest.mark.parametrize("words", [np.array(["cat", "dog"]), np.array([b"cat", b"dog"])])
def test_an_array_of_strings_is_an_argument_and_no_damage(tmp_path, words):
    (tmp_path / "dump_tensor_data").mkdir()
    np.save(tmp_path / "dump_tensor_data" / "words.npy", words)
    array = tensor(None, None, type="numpy.ndarray", dtype=str(words.dtype), data_name="words.npy")
    run = tracemodel.load(write(tmp_path, {FC: forward(array, tensor())}))
    assert (run.notices, run.verdict) == ([], "No problem found in 1 call.")
    assert run.calls[0].arguments == {"args.0": f"ndarray(dtype={words.dtype}, shape=[2])"}
