"""Compute the Gram matrix of the training rows, unless it is too large."""

from svmflow import workflow
from svmflow.project import load_artifact, load_config, paths, print_status, run_main, save_artifact


def main() -> None:
    config = load_config()
    kernel = workflow.compute_kernel(load_artifact(paths.SCALED_TRAIN), config)
    save_artifact(paths.KERNEL, kernel)
    if kernel.entries is None and config.device == "cpu":
        print_status("The kernel matrix is not saved: `solve` computes it as needed.")


if __name__ == "__main__":
    run_main(main)
