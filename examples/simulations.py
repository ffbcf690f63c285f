"""Simulation commands with input and output files, on workers that share no disk with this machine.

python examples/simulations.py cluster.json
"""

import sys
from pathlib import Path

import gpulease

Path("mesh.txt").write_text("".join(f"{n}\n" for n in range(1000)))

with gpulease.connect(sys.argv[1]) as client:
    simulations = [
        gpulease.command(
            f"awk '{{ sum += $1 * {speed} }} END {{ print sum }}' mesh.txt > results/speed-{speed}.txt; hostname",
            inputs=["mesh.txt"],  # Sent to each worker once
            outputs=[f"results/speed-{speed}.txt"],
            timeout="10m",
        )
        for speed in range(1, 9)
    ]
    for speed, result in enumerate(client.gather([client.submit(each) for each in simulations]), 1):
        print(f"speed {speed}: {Path(f'results/speed-{speed}.txt').read_text().strip()} on {result.stdout.strip()}")
