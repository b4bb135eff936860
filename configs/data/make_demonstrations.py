"""Writes the demonstrations that the policy configs imitate. Run it with `tools/dev python`.

Both controllers steer a point mass to the origin. `obs` is its position and velocity: (x, y, vx, vy).
"""

from pathlib import Path

import torch
from safetensors.torch import save_file

ROWS = 2048


def main() -> None:
    torch.manual_seed(0)
    obs = torch.rand(ROWS, 4) * 2 - 1
    force = -obs[:, :2] - 0.5 * obs[:, 2:]
    # One of four thrusters (+x, +y, -x, -y): the one most in line with the force.
    thruster = torch.cat([force, -force], dim=1).argmax(dim=1)
    folder = Path(__file__).parent
    save_file({"obs": obs, "action": thruster, "return": -obs.square().mean(dim=1)}, folder / "thrusters.safetensors")
    save_file({"obs": obs, "action": (force + 0.05 * torch.randn(ROWS, 2)).tanh()}, folder / "forces.safetensors")


if __name__ == "__main__":
    main()
