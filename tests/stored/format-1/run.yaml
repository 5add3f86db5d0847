data:
  label: clicked
  train: log.csv
features:
  crosses:
  - - user
    - age
  dense:
  - price
  - buckets: 4
    name: age
    transform: bucket
  sparse:
  - user
  - name: item
    table: items
  - name: history
    pooling: mean
    separator: '|'
    table: items
  - name: tags
    pooling: sum
    separator: '|'
    weights: tag_weights
  - column: time
    name: hour
    part: hour
model:
  batch_norm: true
  cross_layers: 1
  dropout: 0
  embedding_dim: 3
  mlp:
  - 4
output: out
train:
  batch_size: 100
  device: cpu
  epochs: 2
  keep_checkpoints: 1
  patience: 0
  precision: fp32
