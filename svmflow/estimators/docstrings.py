"""The numpydoc text that SVC, NuSVC, SVR, NuSVR and OneClassSVM share."""

import inspect
from textwrap import fill

# Each entry is a name's type and description. Defaults come from the constructor's signature.
_PARAMETERS = {
    "C": (
        "float",
        "Weight of the training loss against the width of the margin. Must be positive. A smaller "
        "value regularizes more.",
    ),
    "nu": (
        "float",
        "Upper bound on the fraction of training samples that violate the margin, and lower bound "
        "on the fraction that are support vectors. Must be in (0, 1].",
    ),
    "epsilon": ("float", "Residuals up to this size, in the unit of `y`, have no loss."),
    "kernel": (
        "{'rbf', 'laplace', 'linear', 'poly', 'sigmoid', 'precomputed'} or callable",
        "Kernel function. With 'precomputed', `X` is the kernel matrix between the given samples "
        "and the training samples. A callable takes two sets of samples and returns that matrix.",
    ),
    "degree": ("int", "Exponent of the 'poly' kernel, (gamma * <x, z> + coef0) ** degree."),
    "gamma": (
        "{'scale', 'auto'} or float",
        "Factor on the distance or dot product in every built-in kernel but 'linear'. A larger "
        "value gives a more flexible model. 'scale' is 1 / (n_features * X.var()), and 'auto' is "
        "1 / n_features.",
    ),
    "coef0": ("float", "Constant added to the dot product in the 'poly' and 'sigmoid' kernels."),
    "shrinking": ("bool", "Has no effect. Accepted for compatibility with scikit-learn."),
    "probability": (
        "bool",
        "Whether `fit` also calibrates probabilities for `predict_proba`, by Platt scaling of "
        "out-of-fold decision values. This takes up to five more fits.",
    ),
    "tol": ("float", "The solver stops when the KKT gap is at most this value."),
    "cache_size": ("float", "Has no effect. Accepted for compatibility with scikit-learn."),
    "class_weight": (
        "dict, 'balanced' or None",
        "Factor on the sample weights of each class, by label. 'balanced' counters class "
        "imbalance with n_samples / (n_classes * class_size).",
    ),
    "verbose": ("bool", "Whether `fit` shows its progress."),
    "max_iter": ("int", "Maximum number of solver iterations, or -1 to set none."),
    "decision_function_shape": (
        "{'ovr', 'ovo'}",
        "Whether `decision_function` returns a column per class or per pair of classes. Training "
        "is one-vs-one in both cases. Has no effect with two classes.",
    ),
    "break_ties": (
        "bool",
        "Whether `predict` resolves a tied vote by the decision values. Otherwise the first tied "
        "class in `classes_` is predicted. Requires decision_function_shape='ovr'.",
    ),
    "random_state": (
        "int, RandomState instance or None",
        "Seed of the calibration folds when probability=True. None uses a fixed seed.",
    ),
    "loss": (
        "{'hinge', 'squared_hinge'}",
        "Whether a sample's loss is its margin violation or the square of it. 'squared_hinge' "
        "excludes the 'sigmoid' kernel, and 'poly' with a negative `coef0`.",
    ),
    "sigma": (
        "float or None",
        "Kernel bandwidth, as an alternative to `gamma`: gamma = 1 / (2 * sigma ** 2), or "
        "1 / sigma for 'laplace'.",
    ),
    "warm_start": (
        "bool",
        "Whether `fit` starts from the previous solution if the shape of `X` and the classes are "
        "unchanged.",
    ),
    "max_time": (
        "float or None",
        "Time limit of `fit` in seconds. At the limit it keeps the current solution and issues a "
        "ConvergenceWarning.",
    ),
    "n_jobs": (
        "int or None",
        "Number of threads. None and -1 use all available cores, and -2 all but one. Results do "
        "not depend on it.",
    ),
    "scheduler": (
        "str or None",
        "Address of a Dask scheduler to fit on, such as 'tcp://127.0.0.1:8786'.",
    ),
    "device": ("{'cpu', 'cuda'}", "Device that computes kernel products, to fit and to predict."),
}

_COMMON_ATTRIBUTES = {
    "support_": ("ndarray of shape (n_SV,)", "Indices of the support vectors in the training set."),
    "support_vectors_": (
        "{ndarray, sparse matrix} of shape (n_SV, n_features)",
        "The support vectors. Empty with a precomputed or callable kernel.",
    ),
    "n_support_": ("ndarray of shape (1,)", "Number of support vectors."),
    "dual_coef_": (
        "{ndarray, sparse matrix} of shape (1, n_SV)",
        "Factor on each support vector's kernel value in the decision function.",
    ),
    "coef_": (
        "{ndarray, sparse matrix} of shape (1, n_features)",
        "Feature weights. Read-only, and available only with kernel='linear'.",
    ),
    "intercept_": ("ndarray of shape (1,)", "Bias of the decision function."),
    "n_iter_": ("int", "Number of solver iterations."),
    "kkt_gap_": ("float", "Largest violation of the optimality conditions, to compare with `tol`."),
    "objective_": ("float", "Value of the dual objective, summed over any pairs of classes."),
    "fit_status_": ("int", "0 if the solver converged, and 1 if it issued a ConvergenceWarning."),
    "shape_fit_": ("tuple of int", "Shape of the training `X`."),
    "n_features_in_": ("int", "Number of features of the training `X`."),
    "feature_names_in_": (
        "ndarray of shape (n_features_in_,)",
        "Column names of the training `X`. Set only if they are all strings.",
    ),
}

_CLASSIFIER_ATTRIBUTES = {
    "classes_": ("ndarray of shape (n_classes,)", "Sorted class labels."),
    "class_weight_": ("ndarray of shape (n_classes,)", "Each class's factor from `class_weight`."),
    **_COMMON_ATTRIBUTES,
    "n_support_": ("ndarray of shape (n_classes,)", "Number of support vectors of each class."),
    "dual_coef_": (
        "{ndarray, sparse matrix} of shape (n_classes - 1, n_SV)",
        "Each support vector's coefficient against each other class, in LIBSVM's layout.",
    ),
    "coef_": (
        "{ndarray, sparse matrix} of shape (n_pairs, n_features)",
        "Feature weights of each pair of classes. Read-only, and only with kernel='linear'.",
    ),
    "intercept_": (
        "ndarray of shape (n_pairs,)",
        "Bias of each pair of classes. n_pairs is n_classes * (n_classes - 1) / 2.",
    ),
    "n_iter_": ("ndarray of shape (n_pairs,)", "Number of solver iterations of each pair."),
    "probA_": ("ndarray of shape (n_pairs,)", "Platt scaling's A. Empty if probability=False."),
    "probB_": ("ndarray of shape (n_pairs,)", "Platt scaling's B. Empty if probability=False."),
}

_X_PARAMETER = """\
X : {array-like, sparse matrix} of shape (n_samples, n_features)
    The samples. With kernel='precomputed', their kernel matrix against the training
    samples, of shape (n_samples, n_training_samples)."""

_SAMPLE_WEIGHT_PARAMETER = """\
sample_weight : array-like of shape (n_samples,), default=None
    Non-negative weights. A weight of 3 counts as three copies of a sample, and a
    weight of 0 omits it."""


def fill_class_docstring[Estimator](cls: type[Estimator]) -> type[Estimator]:
    """Expand `{parameters}` and `{attributes}` in the docstring of an estimator class."""
    parameters = {}
    for name, parameter in inspect.signature(cls).parameters.items():
        type_name, description = _PARAMETERS[name]
        parameters[name] = f"{type_name}, default={parameter.default!r}", description
    attributes = _CLASSIFIER_ATTRIBUTES if "class_weight" in parameters else _COMMON_ATTRIBUTES
    _substitute(cls, parameters=_format_entries(parameters), attributes=_format_entries(attributes))
    return cls


def fill_method_docstring[Method](method: Method) -> Method:
    """Expand `{X}` and `{sample_weight}` in the docstring of a method."""
    _substitute(method, X=_X_PARAMETER, sample_weight=_SAMPLE_WEIGHT_PARAMETER)
    return method


def _substitute(target: object, **sections: str) -> None:
    if target.__doc__:  # `python -OO` removes docstrings.
        target.__doc__ = inspect.cleandoc(target.__doc__).format(**sections)


def _format_entries(entries: dict[str, tuple[str, str]]) -> str:
    return "\n".join(
        f"{name} : {type_name}\n"
        + fill(description, 88, initial_indent="    ", subsequent_indent="    ")
        for name, (type_name, description) in entries.items()
    )
