"""What every job needs: state on disk, counters, metrics, and a way to start and stop."""
