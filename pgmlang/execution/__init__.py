"""Where work runs and how it survives: threads, tasks here or on a cluster, interrupts and checkpoints."""
