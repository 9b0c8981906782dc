"""A cluster's private WireGuard network: one root service on each host, with a hub on the controller's."""
