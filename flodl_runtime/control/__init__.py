"""The core of both controllers: the port, admission, membership, the common routes and the clock."""
