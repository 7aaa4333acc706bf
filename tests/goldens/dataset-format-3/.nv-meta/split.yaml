split_parts:
  train:
  - train-00000-0001.tar
  - train-00000.tar
  val:
  - val-00000.tar
  test: []
exclude: []
