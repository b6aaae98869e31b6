import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

from adaptnet.cli.main import run_command

os.environ["ADAPTNET_CACHE"] = str(Path(__file__).parent.parent / ".pytest_cache")
if not torch.cuda.device_count():  # Triton reads this as it is imported.
    os.environ["TRITON_INTERPRET"] = "1"


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Runs a command in this process, from an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, status=0):
        outcome = Outcome(
            run_command([str(argument) for argument in arguments]), *capfd.readouterr()
        )
        assert outcome.status == status, outcome.err
        assert "Traceback" not in outcome.err
        return outcome

    return call


def pytest_addoption(parser):
    parser.addoption("--onnxruntime-python", help="an interpreter that has onnxruntime")
    parser.addoption("--random-module-count", type=int, default=60, help="cases for the compiler")


ONNXRUNTIME_SCRIPT = """
import sys, numpy, onnxruntime
outputs = onnxruntime.InferenceSession(sys.argv[1]).run(None, {"x": numpy.load(sys.argv[2])})
numpy.savez(sys.argv[2] + ".npz", *outputs)
"""


@pytest.fixture
def run_onnx(request, tmp_path_factory):
    """Returns an ONNX file's outputs: the reference evaluator's, then any onnxruntime's."""

    def run_file(path, x):
        onnx.checker.check_model(path, full_check=True)
        outputs = ReferenceEvaluator(str(path)).run(None, {"x": x})
        if interpreter := request.config.getoption("--onnxruntime-python"):
            np.save(array_path := tmp_path_factory.mktemp("onnxruntime") / "array.npy", x)
            subprocess.run([interpreter, "-Ic", ONNXRUNTIME_SCRIPT, path, array_path], check=True)
            with np.load(f"{array_path}.npz") as arrays:
                outputs += arrays.values()
        return outputs

    return run_file
