"""The user's torchrun script on a host: its files, its requirements and the record that names them."""
