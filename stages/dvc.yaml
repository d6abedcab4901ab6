# The pipeline is ../dvc.yaml. This file only keeps `dvc exp show --only-changed` narrow.
# DVC shows a column for each dependency, with the hash from the last stage that lists it. This
# stage is read last and never runs, so it has no hashes, and these columns never change.
stages:
  hide_columns:
    cmd: exit 0
    frozen: true
    wdir: ..
    deps: [
      data/interim/table.npz, data/interim/profile.npz, data/interim/train.npz,
      data/interim/test.npz, data/interim/folds.npz, data/interim/search_sample.npz,
      data/interim/alternative_splits.npz, data/interim/encoder.npz, data/interim/encoded_train.npz,
      data/interim/column_weights.npz, data/interim/fold_preprocessors.npz,
      data/interim/scenario_preprocessors.npz,
      data/interim/preprocessor.npz, data/interim/scaled_train.npz, data/interim/kernel.npz,
      data/interim/solution.npz, data/interim/held_out.npz, data/interim/scenarios.npz,
      data/interim/choice.npz, data/interim/search.npz, data/interim/baselines.npz,
      models/model.npz, metrics/cv.json, data/interim/assessment.npz, plots/search_heat_map.png,
      plots/search_by_sigma.png,
    ]
