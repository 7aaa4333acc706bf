"""Find, pin and fingerprint a checkpoint."""
