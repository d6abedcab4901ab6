import os
import pty
import subprocess
import sys
import time

import numpy as np

from benchmarks.cases import make_synthetic
from svmflow.kernels.definitions import Kernel
from svmflow.parallel.workers import Workers
from svmflow.svm.formulations import CSvc, TrainingSpec
from svmflow.svm.training import train_svm
from svmflow.utils import progress
from tests.projects import ROOT


def test_terminal_gets_a_bar():
    program = """
import time
from svmflow.utils.progress import show_progress
with show_progress("solving") as advance:
    advance(0.5)
    input()
"""
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    command = [sys.executable, "-c", program]
    with subprocess.Popen(
        command, cwd=ROOT, env=environment, stdin=subprocess.PIPE, stderr=terminal
    ) as process:
        os.close(terminal)
        output = b""
        while b"50%" not in output and len(output) < 10_000:
            output += os.read(screen, 1000)
        process.communicate(b"\n")
    os.close(screen)
    assert b"solving" in output and b"50%" in output


def test_log_gets_lines_only_from_long_work(monkeypatch, capsys):
    with progress.show_progress("quick") as advance:
        advance(0.5)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0.01)
    with progress.show_progress("slow") as advance:
        advance(0.25)
        time.sleep(0.5)
    assert "slow: 25%" in capsys.readouterr().err


def test_fit_reports_while_it_finds_its_support_vectors_and_after():
    points, labels = make_synthetic(20_000, 10)
    fractions = []
    spec = TrainingSpec(CSvc(1), Kernel("rbf", 0.1), class_count=2)
    train_svm(spec, points, labels, np.ones(len(labels)), Workers(fractions.append))
    output = np.maximum.accumulate(fractions)
    assert output[0] < 0.1 and output[-2] > 0.6 and output[-1] == 1
    assert np.diff(output[:-1]).max() < 0.2  # The last round gains all the digits that are left.
