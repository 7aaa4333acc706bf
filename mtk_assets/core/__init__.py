"""What every layer uses: files, digests, locks, child processes, devices and the types of settings."""
