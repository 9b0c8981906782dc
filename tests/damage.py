"""Damage that leaves a file's size and time as they were."""

import os


def flip_bit(file, offset=-5):
    before = file.stat()
    with file.open("r+b") as stream:
        stream.seek(offset % before.st_size)
        byte = stream.read(1)[0]
        stream.seek(-1, os.SEEK_CUR)
        stream.write(bytes([byte ^ 1]))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
