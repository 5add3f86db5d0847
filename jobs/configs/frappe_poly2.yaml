# Frappe_x1 of the BARS benchmark, tuned on its validation rows. See docs/benchmarks.md.
output: runs/frappe_poly2
data:
  train: data/frappe/train.csv
  valid: data/frappe/valid.csv
  test: data/frappe/test.csv
  label: label
features:
  sparse: [user, item, daytime, weekday, isweekend, homework, cost, weather, country, city]
  min_count: 1
model:
  name: poly2
  pair_table_rows: 4194304
train:
  batch_size: 1024
  initial_accumulator: 0.3
  epochs: 10
  learning_rate: 0.01
  embedding_learning_rate: 0.4
  linear_penalty: 2
  monitor: auc
  patience: 0
