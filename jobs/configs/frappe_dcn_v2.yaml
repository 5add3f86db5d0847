# Frappe_x1 of the BARS benchmark, tuned on its validation rows. See docs/benchmarks.md.
output: runs/frappe_dcn_v2
data:
  train: data/frappe/train.csv
  valid: data/frappe/valid.csv
  test: data/frappe/test.csv
  label: label
features:
  sparse: [user, item, daytime, weekday, isweekend, homework, cost, weather, country, city]
  # A user opens the same few apps again and again, so the pair says more than any context does.
  crosses: [{of: [user, item]}]
  min_count: 1
model:
  name: dcn_v2
train:
  embedding_penalty: 300
  monitor: auc
