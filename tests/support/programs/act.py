"""A job that does what its hidden steps say, so that no argument shows a file or a port. It prints what it has seen.

The argument is hex for steps such as "read a; await b; write c". `await` and `mark` use files that are not watched.
"""

import ctypes
import glob
import os
import shutil
import socket
import sqlite3
import struct
import subprocess
import sys
import time

SIGNALS = os.environ.get("ACT_SIGNALS", "")
name, _, hidden = sys.argv[1:]
seen = []
listeners = []


def signal_path(word):
    return f"{SIGNALS}/{word}.lock"


def made():
    return f"{name} <{' '.join(seen)}>\n"


def run(verb, word="", *more):
    match verb:
        case "read":
            with open(word) as file:
                seen.append(file.read().strip())
        case "try":
            run("read", word) if os.path.exists(word) else seen.append("none")
        case "test":
            seen.append(str(os.path.exists(word)))
        case "list":
            seen.append(",".join(sorted(os.listdir(word))))
        case "glob":
            seen.append(",".join(sorted(glob.glob(word))))
        case "write" | "append":
            os.makedirs(os.path.dirname(word) or ".", exist_ok=True)
            with open(word, verb[0]) as file:
                file.write(made())
        case "row":  # With a header, if the file is new or else if it is empty
            is_new = not more and not os.path.exists(word)
            with open(word, "a") as file:
                file.write("header\n" * (is_new or bool(more and not file.tell())) + f"{name}\n")
        case "shell":
            os.system(" ".join([word, *more]))
        case "spawn":
            seen.append(subprocess.run([word, *more], stdout=subprocess.PIPE, text=True).stdout.strip())
        case "log":
            with open(word, "a") as file:
                subprocess.run(more, stdout=file)
        case "pipe":  # With no wait for its end
            seen.append((pipe := os.popen(" ".join([word, *more]))).read().strip())
            listeners.append(pipe)
        case "move":
            os.rename(word, more[0])
        case "lend":  # As NumPy does
            with open(word, "ab") as file:
                file.tell()
                os.write(file.fileno(), made().encode())
        case "dated":
            run("write", time.strftime(word))
        case "update":
            with open(word, "r+") as file:
                file.write(made())
        case "start":
            with open(word) as file:
                seen.append(file.read(3))
        case "insert":
            database = sqlite3.connect(word, isolation_level=None)
            database.execute("CREATE TABLE IF NOT EXISTS names (name)")
            database.execute("INSERT INTO names VALUES (?)", [name])
            seen.append(",".join(each for (each,) in database.execute("SELECT name FROM names")))
        case "replace":
            run("write", f"{word}.{name}.tmp")
            os.replace(f"{word}.{name}.tmp", word)
        case "remove":
            shutil.rmtree(word) if os.path.isdir(word) else os.remove(word)
        case "link":
            if os.path.islink(word):
                os.remove(word)
            os.symlink(f"{name}.pt", word)
            run("write", f"{name}.pt")
        case "mkdir":
            os.mkdir(word)
        case "number":
            folder = next(each for each in (f"{word}{n or ''}" for n in range(99)) if not os.path.exists(each))
            run("write", f"{folder}/result")
        case "stamp":
            folder = time.strftime(f"{word}/%Y-%m-%d/%H-%M-%S")
            os.makedirs(folder, exist_ok=not more)
            run("write", f"{folder}/{name}")
        case "bind":
            listeners.append(socket.create_server(("127.0.0.1", int(word))))
        case "native":  # As a library would, with no audit event
            listeners.append(socket.socket())
            address = struct.pack("=H", socket.AF_INET) + struct.pack("!H4B8x", int(word), 127, 0, 0, 1)
            if ctypes.CDLL(None).bind(listeners[0].fileno(), address, len(address)):
                sys.exit("Address already in use")
        case "serve":
            run("bind", word)
            while True:
                with listeners[0].accept()[0] as connection:
                    connection.sendall(made().encode())
        case "ask":
            with socket.create_connection(("127.0.0.1", int(word))) as connection:
                seen.append(connection.makefile().read().strip())
        case "sleep" if SIGNALS:
            time.sleep(float(word))
        case "mark" if SIGNALS:
            with open(signal_path(word), "a") as file:
                file.write(f"{name}\n")
        case "release":  # The job whose name is the number before
            run("mark", f"after{int(name) - 1}")
        case "await" if SIGNALS:
            while not os.path.exists(signal_path(word)):
                time.sleep(0.01)
        case "tick":  # So that jobs which start together are in one second
            time.sleep(1.05 - time.time() % 1)


run("mark", "tries")
for step in bytes.fromhex(hidden[1:]).decode().replace("@", name).split(";"):
    run(*step.split())
print(made(), end="")
