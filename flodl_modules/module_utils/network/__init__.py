"""A cluster's private WireGuard network: one root service on each host, with a hub on the controller's.

It lies outside `deploy.home`: it must outlive a controller's restart, and root must not run files that the
service's user can write.
"""
