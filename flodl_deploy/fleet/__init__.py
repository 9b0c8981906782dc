"""The roster of the hosts that a cluster was installed on, and its lock."""
