"""What runs on a host: the standard library only, on Python 3.8 and newer."""
