"""What the control node downloads or builds for hosts: wheels, Pythons, libtorch and the zipapp."""
