# The Criteo Display Advertising Challenge: 45M rows. Not run at full size.
output: runs/criteo_kaggle
data:
  train: data/criteo/train.txt  # its test.txt has no labels
  label: label
  columns: [label, I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13,
    C1, C2, C3, C4, C5, C6, C7, C8, C9, C10, C11, C12, C13,
    C14, C15, C16, C17, C18, C19, C20, C21, C22, C23, C24, C25, C26]
  split: {valid: 0.1, test: 0.1}
features:
  dense: [I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13]
  sparse: [C1, C2, C3, C4, C5, C6, C7, C8, C9, C10, C11, C12, C13,
    C14, C15, C16, C17, C18, C19, C20, C21, C22, C23, C24, C25, C26]
  min_count: 10
model:
  mlp: [400, 400, 400]
  cross_layers: 3
