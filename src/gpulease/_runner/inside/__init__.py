"""The code that runs in the processes below a worker: template, keeper and runner."""
