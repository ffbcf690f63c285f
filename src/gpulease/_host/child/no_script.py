"""A runner's main module. Launchers such as Lightning's start that again to get their other ranks."""

import sys

if __name__ == "__main__":
    sys.exit(
        "gpulease: this task tried to start its script again, as Lightning's strategy='ddp' does, but a task is a "
        "function and has no script. Start its ranks with gpulease.run_group(client, function, size=N), or run the "
        "script as a gpulease.command."
    )
