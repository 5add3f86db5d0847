# Frappe_x1 of the BARS benchmark, tuned on its validation rows. See docs/benchmarks.md.
output: runs/frappe_deepfm
data:
  train: data/frappe/train.csv
  valid: data/frappe/valid.csv
  test: data/frappe/test.csv
  label: label
features:
  sparse: [user, item, daytime, weekday, isweekend, homework, cost, weather, country, city]
  min_count: 1
model:
  name: deepfm
  embedding_dim: 16
  mlp: [256, 256]
  activation: relu
  batch_norm: true
  dropout: 0.2
train:
  batch_size: 1024
  initial_accumulator: 1
  epochs: 15
  learning_rate: 0.002
  embedding_learning_rate: 0.02
  embedding_penalty: 10000
  linear_penalty: 10000
  monitor: auc
  patience: 0
