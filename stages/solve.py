"""Solve the SVM dual problem on the training kernel."""

import time

from svmflow import workflow
from svmflow.project import (
    load_artifact,
    load_config,
    open_stage_workers,
    paths,
    print_status,
    run_main,
    save_artifact,
    write_metrics,
)


def main() -> None:
    config = load_config()
    kernel, scaled = load_artifact(paths.KERNEL), load_artifact(paths.SCALED_TRAIN)
    with open_stage_workers("solve") as workers:
        start_time = time.perf_counter()
        model = workflow.solve_dual(kernel, scaled, config, workers)
        seconds = time.perf_counter() - start_time
    save_artifact(paths.SOLUTION, model)
    write_metrics(paths.SOLVER_METRICS, model.solution.summarize())
    print_status(
        f"Trained in {seconds:.2f} s: {model.support_vectors.shape[0]:,} support vectors, "
        f"KKT gap {model.solution.kkt_gaps.max():.1e}."
    )
    if warning := model.solution.format_warning(config.tol):
        print_status(f"Warning: {warning} Lower C, or raise tol.")


if __name__ == "__main__":
    run_main(main)
