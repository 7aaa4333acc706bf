shard_counts:
  train-00000.tar: 2
