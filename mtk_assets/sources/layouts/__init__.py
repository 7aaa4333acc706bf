"""The layouts of corpora. Each gives rows, and a shard also gives its members' bytes."""
