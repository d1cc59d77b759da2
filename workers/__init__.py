"""All that runs in a worker. Import it as `prefetch.workers`."""
