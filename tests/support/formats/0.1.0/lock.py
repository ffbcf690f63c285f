"""Claim a GPU as version 0.1.0 does, until standard input ends."""

import fcntl
import hashlib
import os
import struct
import sys

offset = int.from_bytes(hashlib.sha256(sys.argv[1].encode()).digest()[:7])
try:
    lock = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, offset, 1, 0)
    fcntl.fcntl(os.open("/dev/full", os.O_RDWR), fcntl.F_OFD_SETLK, lock)
    print("claimed", flush=True)
except BlockingIOError:
    print("taken", flush=True)
sys.stdin.read()
