"""The steps that fit the SVM: the kernel matrix and the dual solve."""

from dataclasses import replace

import numpy as np

from svmflow.config import Config
from svmflow.data.dataset import TransformedData
from svmflow.kernels.factory import TrainingKernel
from svmflow.model_selection.spec import build_kernel, build_training_spec
from svmflow.parallel.workers import Workers
from svmflow.svm.model import SupportVectorModel
from svmflow.svm.training import train_svm


def compute_kernel(scaled: TransformedData, config: Config) -> TrainingKernel:
    """Compute the Gram matrix of the training rows, unless it exceeds `kernel_matrix_mb`.

    Parameters
    ----------
    scaled : TransformedData
        From `scale_features`.
    config : Config
        Gives `kernel`, `sigma`, `degree` and `coef0`.

    Returns
    -------
    TrainingKernel
        The kernel, with its entries if they fit. Otherwise the solver computes them on demand.
    """
    kernel = build_kernel(config, scaled, config.sigma)
    max_megabytes = config.kernel_matrix_mb if config.device == "cpu" else 0
    return TrainingKernel.from_data(kernel, scaled.X, max_megabytes)


def solve_dual(
    kernel: TrainingKernel, scaled: TransformedData, config: Config, workers: Workers | None = None
) -> SupportVectorModel:
    """Solve the SVM dual problem to a KKT gap of at most `tol`.

    Parameters
    ----------
    kernel : TrainingKernel
        From `compute_kernel`.
    scaled : TransformedData
        From `scale_features`.
    config : Config
        Gives `C`, `loss`, `epsilon`, `class_weight`, `solver` and `tol`.
    workers : Workers, optional
        Where the fit runs, and where progress is reported.

    Returns
    -------
    SupportVectorModel
        The support vectors, their coefficients and the biases.
    """
    spec = build_training_spec(config, scaled, config.sigma, config.C)
    spec = replace(spec, kernel=kernel.kernel, solver=config.solver)
    sample_weight, matrix = np.ones(len(scaled.y)), kernel.to_matrix(scaled.X)
    return train_svm(spec, scaled.X, scaled.y, sample_weight, workers or Workers(), matrix=matrix)
