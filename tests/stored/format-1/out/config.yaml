output: /tmp/example/out
data:
  format: auto
  quoted: true
  encoding: utf-8
  decimal: auto
  missing: []
  train: [/tmp/example/log.csv]
  label: clicked
  split: {by: fraction}
  keep_negatives: 1.0
  max_bad_rows: 0
features:
  dense:
  - {name: price, transform: log}
  - {name: age, transform: bucket, buckets: 4}
  sparse:
  - {name: user, list: false, pooling: sum, max_length: 256}
  - {name: item, list: false, pooling: sum, max_length: 256, table: items}
  - {name: history, separator: '|', list: false, pooling: mean, max_length: 256, table: items}
  - {name: tags, separator: '|', list: false, pooling: sum, max_length: 256, weights: tag_weights}
  - {name: hour, column: time, list: false, pooling: sum, max_length: 256, part: hour}
  crosses:
  - of: [user, age]
    max_length: 256
  min_count: 5
  max_ids: 20000000
model:
  name: dcn_v2
  embedding_dim: 3
  init_std: 0.01
  mlp: [4]
  activation: silu
  batch_norm: true
  dropout: 0.0
  cross_layers: 1
  structure: stacked
  first_order: true
  gate: softmax
  max_pairs: 4096
  options: {}
train: {batch_size: 100, epochs: 2, seed: 0, learning_rate: 0.001, embedding_learning_rate: 0.1,
  initial_accumulator: 222.2, weight_decay: 0.0, embedding_penalty: 100.0, linear_penalty: 3.5,
  warmup_steps: 0, decay: linear, decay_from: 0.5, plateau_factor: 1.0, patience: 0,
  validate_every: 3, monitor: logloss, device: cpu, precision: fp32, keep_checkpoints: 1,
  checkpoint_mode: auto, timeout: 600.0, restarts: 3}
sharding:
  tables: {}
  table_precision: fp32
evaluation:
  slices: []
  calibrate: true
daily: {holdout: 0.1, epochs: 1, id_days: 14, baseline_days: 7, min_row_ratio: 0.6,
  max_click_odds_ratio: 1.5, max_drift: 0.3, tolerance: 0.0, keep_releases: 7}
sweep:
  models: [lr, poly2, fm, ffm, deepfm, dcn, dcn_v2]
  space: {}
