"""From the cluster file and the surveys to a manifest for each host."""
