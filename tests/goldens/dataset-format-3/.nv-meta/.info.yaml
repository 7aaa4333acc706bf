shard_counts:
  train-00000-0001.tar: 1
  train-00000.tar: 1
  val-00000.tar: 1
