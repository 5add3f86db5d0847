# The Criteo 1TB Click Logs: 24 days, 4.4 billion rows. Not run at full size.
# Unpack the days first: a gzip file is read by one task, and a plain one by many.
output: runs/criteo_1tb
data:
  train:
    - data/criteo_1tb/day_?
    - data/criteo_1tb/day_1?
    - data/criteo_1tb/day_2[0-2]
  test: data/criteo_1tb/day_23
  label: label
  columns: [label, I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13,
    C1, C2, C3, C4, C5, C6, C7, C8, C9, C10, C11, C12, C13,
    C14, C15, C16, C17, C18, C19, C20, C21, C22, C23, C24, C25, C26]
features:
  dense: [I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13]
  sparse: [C1, C2, C3, C4, C5, C6, C7, C8, C9, C10, C11, C12, C13,
    C14, C15, C16, C17, C18, C19, C20, C21, C22, C23, C24, C25, C26]
  max_ids: 40000000
model:
  embedding_dim: 64
  mlp: [1024, 512, 256]
  cross_layers: 3
  cross_rank: 256
train:
  batch_size: 65536
  warmup_steps: 1000
