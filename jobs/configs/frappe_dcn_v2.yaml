# Frappe_x1 of the BARS benchmark, tuned on its validation rows. See docs/benchmarks.md.
output: runs/frappe_dcn_v2
data:
  train: data/frappe/train.csv
  valid: data/frappe/valid.csv
  test: data/frappe/test.csv
  label: label
features:
  sparse: [user, item, daytime, weekday, isweekend, homework, cost, weather, country, city]
  min_count: 1
model:
  name: dcn_v2
  embedding_dim: 32
  vector_gain: 24
  cross_layers: 2
  cross_rank: 0
  first_order: false
  mlp: [400, 400]
  activation: relu
  batch_norm: true
  dropout: 0.4
train:
  batch_size: 1024
  epochs: 12
  weight_decay: 0.2
  embedding_penalty: 200
  monitor: auc
  patience: 2
