C: 1.0                # the cost of a row on the wrong side of the margin
sigma: 1.0            # rbf: exp(-|x - z|^2 / (2 sigma^2)); laplace: exp(-|x - z|_1 / sigma)
test_size: 0.3
seed: 42

task: classification  # classification or regression
kernel: rbf           # rbf, laplace, linear, poly, sigmoid, or learned: a sum of kernels fitted to the table
loss: hinge           # hinge or squared_hinge
scaling: standard     # standard, or robust for skewed columns and outliers
column_weights: none  # none, or learned so that columns count as far as they help
missing_indicator: false  # true adds a 0/1 feature for each column with missing values
linear_term: false    # true lets a regression extrapolate along numbers and dates with a linear effect
degree: 3
coef0: 0.0
class_weight: none    # none or balanced
threshold: margin     # two classes: margin, best, a probability, "recall 0.8", "precision 0.9" or "cost 5"
epsilon: 0.1          # regression: errors below this many deviations of the target cost nothing
target_transform: none  # regression: none or log
pca: none             # none, or a number of components
solver: smo           # smo, or slsqp (scipy's general solver: slow, for cross-checks)
tol: 0.001
kernel_matrix_mb: 128 # a larger Gram matrix is computed on demand
device: cpu           # cpu, or cuda for an NVIDIA GPU
features: {}          # name: expression over the columns, such as room_size: log(area / rooms)

data:
  path: data/raw/fitness_sample.csv
  target: is_fit
  encoding: auto      # auto, or a text file's encoding, such as cp1250 or gb18030
  positive: auto      # the class that precision and recall describe; auto: yes/true/1, else the rarer
  drop: []            # columns to leave out
  numeric: []         # columns to use as numbers, whatever was inferred
  categorical: []     # columns to use as categories, whatever was inferred
  text: []            # columns to use as text, whatever was inferred
  missing_values: []  # more cell values to read as missing; invalid means every cell that does not parse
split:
  group: auto         # auto, none, or a column: its rows stay on one side
  time: auto          # auto, none, or a column: train on the past, test on the future
  test_path: none     # a file of test rows, in place of test_size
cv:
  folds: 5            # 0 skips cross-validation, the search and probabilities
tune:
  sigma: [0.1, 0.5, 1, 2, 5, 10, 20]  # a list, or auto to follow the distances in the data
  C: [0.1, 1, 10, 100]
  metric: accuracy    # accuracy, balanced_accuracy, f1, roc_auc, average_precision, log_loss; rmse, mae, r2, mape, rmsle
  max_rows: 5000
