"""The conversion of a `Config` to the solver's arguments."""

from svmflow.config import Config
from svmflow.data.dataset import TransformedData
from svmflow.kernels.definitions import Kernel, sigma_to_gamma
from svmflow.preprocessing.linear import add_linear_term
from svmflow.solver.problem import StoppingCriteria
from svmflow.svm.formulations import CSvc, EpsilonSvr, TrainingSpec


def build_kernel(config: Config, data: TransformedData, sigma: float) -> Kernel:
    """Return `config.kernel` on the dense block of `data`, plus any linear term."""
    if config.kernel == "learned":
        assert data.learned_kernel
        return data.learned_kernel.scale_bandwidth(sigma)
    kernel = Kernel(
        config.kernel, sigma_to_gamma(config.kernel, sigma), config.degree, config.coef0
    )
    return add_linear_term(kernel, data.X.shape[1], data.linear_width)


def build_training_spec(
    config: Config, data: TransformedData, sigma: float, C: float
) -> TrainingSpec:
    """`sigma` and `C` are arguments because the search must not depend on `config`'s values."""
    class_count = data.class_count
    return TrainingSpec(
        CSvc(C, config.loss) if class_count else EpsilonSvr(C, config.epsilon, config.loss),
        build_kernel(config, data, sigma),
        class_count or None,
        config.class_weight,
        StoppingCriteria(config.tol),
        matrix_megabytes=config.kernel_matrix_mb,
        device=config.device,
    )
