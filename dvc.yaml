# versions.json holds the versions of svmflow and its libraries, so an update reruns the stages that
# list them. Outputs with `cache: false` are kept in Git, except the Gram matrix.
# The detailed metrics of a sweep are listed under `plots`: under `outs` they would keep a stage out
# of DVC's run cache, and under `metrics` each of their keys would be a column of `dvc exp show`.
stages:
  versions:
    cmd: python -m stages.versions
    always_changed: true
    outs: [{versions.json: {cache: false}}]

  load:
    cmd: python -m stages.load
    deps: [stages/load.py, "${data.path}"]
    params: [
      task, data.path, data.target, data.encoding, data.positive, data.drop, data.numeric,
      data.categorical, data.missing_values, split.group, split.time, split.test_path, data.text,
      features, {versions.json: [core, parsing, test_table]},
    ]
    outs: [data/interim/table.npz]

  profile:
    cmd: python -m stages.profile
    deps: [stages/profile.py, data/interim/table.npz]
    params: [{versions.json: [core]}]
    outs: [data/interim/profile.npz]

  split:
    cmd: python -m stages.split
    deps: [stages/split.py, data/interim/table.npz]
    params: [
      test_size, seed, cv.folds, split.group, split.time, tune.max_rows,
      {versions.json: [core, sklearn]},
    ]
    outs: [
      data/interim/train.npz, data/interim/test.npz, data/interim/folds.npz,
      data/interim/search_sample.npz, data/interim/alternative_splits.npz,
    ]

  impute_encode:
    cmd: python -m stages.impute_encode
    deps: [stages/impute_encode.py, data/interim/train.npz]
    params: [
      kernel, column_weights, missing_indicator, linear_term, target_transform,
      {versions.json: [core, sklearn]},
    ]
    outs: [data/interim/encoder.npz, data/interim/encoded_train.npz]

  weigh:
    cmd: python -m stages.weigh
    deps: [
      stages/weigh.py, data/interim/encoder.npz, data/interim/encoded_train.npz,
      data/interim/train.npz, data/interim/folds.npz, data/interim/alternative_splits.npz,
    ]
    params: [
      scaling, column_weights, kernel, class_weight, pca, missing_indicator, linear_term,
      target_transform, {versions.json: [core, sklearn]},
    ]
    outs: [
      data/interim/column_weights.npz, data/interim/fold_preprocessors.npz,
      data/interim/scenario_preprocessors.npz,
    ]

  scale:
    cmd: python -m stages.scale
    deps: [
      stages/scale.py, data/interim/encoder.npz, data/interim/encoded_train.npz,
      data/interim/column_weights.npz,
    ]
    params: [scaling, pca, target_transform, {versions.json: [core, sklearn]}]
    outs: [data/interim/preprocessor.npz, data/interim/scaled_train.npz]

  kernel:
    cmd: python -m stages.kernel
    deps: [stages/kernel.py, data/interim/scaled_train.npz]
    params: [kernel, sigma, degree, coef0, kernel_matrix_mb, device, {versions.json: [core]}]
    outs:
      # Quick to compute again, and too large to cache for every sigma.
      - data/interim/kernel.npz: {cache: false}

  solve:
    cmd: python -m stages.solve
    deps: [stages/solve.py, data/interim/kernel.npz, data/interim/scaled_train.npz]
    params: [
      C, kernel, sigma, degree, coef0, loss, epsilon, class_weight, solver, tol, kernel_matrix_mb,
      device, {versions.json: [core]},
    ]
    outs: [data/interim/solution.npz]
    plots:
      - metrics/solver.json: {cache: false}

  cross_validate:
    cmd: python -m stages.cross_validate
    deps: [
      stages/cross_validate.py, data/interim/train.npz, data/interim/folds.npz,
      data/interim/fold_preprocessors.npz, data/interim/alternative_splits.npz,
      data/interim/scenario_preprocessors.npz,
    ]
    params: [
      C, kernel, sigma, degree, coef0, loss, epsilon, class_weight, tol, kernel_matrix_mb, device,
      tune.metric, {versions.json: [core, sklearn]},
    ]
    outs: [data/interim/held_out.npz, data/interim/scenarios.npz]

  choose:
    cmd: python -m stages.choose
    deps: [stages/choose.py, data/interim/search_sample.npz]
    params: [
      class_weight, threshold, pca, device, tune.metric, missing_indicator, linear_term,
      {versions.json: [core, sklearn]},
    ]
    outs: [data/interim/choice.npz]

  tune:
    cmd: python -m stages.tune
    deps: [stages/tune.py, data/interim/search_sample.npz, data/interim/choice.npz]
    params: [
      scaling, column_weights, kernel, degree, coef0, loss, epsilon, class_weight, pca, tol,
      kernel_matrix_mb, device, tune.sigma, tune.C, tune.metric, missing_indicator, linear_term,
      target_transform, threshold, {versions.json: [core, sklearn]},
    ]
    outs:
      - data/interim/search.npz
      - metrics/tuning.json: {cache: false}
      - plots/search.csv: {cache: false}

  baselines:
    cmd: python -m stages.baselines
    deps: [stages/baselines.py, data/interim/train.npz, data/interim/test.npz]
    params: [
      seed, class_weight, threshold, tune.metric, target_transform, missing_indicator,
      {versions.json: [core, sklearn]},
    ]
    outs:
      - data/interim/baselines.npz
      - metrics/baselines.json: {cache: false}

  export:
    cmd: python -m stages.export
    deps: [
      stages/export.py, data/interim/train.npz, data/interim/preprocessor.npz,
      data/interim/solution.npz, data/interim/held_out.npz,
    ]
    params: [
      task, C, sigma, kernel, loss, scaling, column_weights, degree, coef0, class_weight, threshold,
      epsilon, pca, solver, tol, seed, data.positive, data.drop, data.numeric, data.categorical,
      data.missing_values, split.group, split.time, cv.folds, tune.metric, data.text,
      target_transform, missing_indicator, linear_term, features, {versions.json: [core, sklearn]},
    ]
    outs: [models/model.npz]
    plots:
      - metrics/cv.json: {cache: false}

  evaluate:
    cmd: python -m stages.evaluate
    deps: [
      stages/evaluate.py, models/model.npz, data/interim/train.npz, data/interim/test.npz,
      data/interim/scenarios.npz,
    ]
    params: [seed, device, tune.metric, {versions.json: [core, sklearn]}]
    outs: [data/interim/assessment.npz, data/interim/test_rows.npz, plots/predictions.csv]
    metrics:
      - metrics/summary.json: {cache: false}
    plots:
      - metrics/scores.json: {cache: false}
      - plots/confusion.csv:
          {cache: false, template: .dvc/plots/confusion_matrix.json, x: predicted, y: actual}
      - plots/roc.csv: {cache: false, template: simple, x: false_positive_rate, y: recall}
      - plots/precision_recall.csv: {cache: false, template: simple, x: recall, y: precision}
      - metrics/classification_report.csv:
          {cache: false, template: .dvc/plots/recall_by_class.json, x: recall, y: class}

  plot_search:
    cmd: python -m stages.plot_search
    deps: [stages/plot_search.py, data/interim/search.npz]
    params: [{versions.json: [core, plotting]}]
    outs:
      - plots/search_heat_map.png: {cache: false}
      - plots/search_by_sigma.png: {cache: false}

  plot:
    cmd: python -m stages.plot
    deps: [
      stages/plot.py, models/model.npz, metrics/cv.json, data/interim/profile.npz,
      data/interim/assessment.npz, data/interim/held_out.npz, data/interim/search.npz,
      data/interim/baselines.npz, data/interim/column_weights.npz, plots/search_heat_map.png,
      plots/search_by_sigma.png,
    ]
    params: [{params.yaml: []}, {versions.json: [core, plotting]}]
    outs: [plots/report.html]
    plots:
      - plots/confusion_matrix.png: {cache: false}
      - plots/prediction_distribution.png: {cache: false}
      # These show single rows, so they stay out of Git.
      - plots/real_vs_predicted.png
      - plots/decision_function.png
