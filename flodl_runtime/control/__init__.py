"""What both controllers share: their port, admission, window and clock."""
