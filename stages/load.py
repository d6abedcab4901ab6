"""Read the table, and infer the type of each column."""

from svmflow.project import load_config, load_table, paths, print_status, run_main, save_artifact


def main() -> None:
    dataset = load_table(load_config())
    save_artifact(paths.TABLE, dataset)
    row_count, feature_count = dataset.features.values.shape
    target = f"{len(dataset.classes)} classes" if dataset.classes else "a continuous target"
    print_status(f"{row_count:,} rows, {feature_count:,} features, {target}.", *dataset.notes)


if __name__ == "__main__":
    run_main(main)
