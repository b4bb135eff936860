"""Writes the made-up series that configs/forecast.yaml forecasts. It needs only Python.

Each of two sites has an hourly temperature, and a demand for power that follows the time of day and the cold.
"""

import csv
import math
import random
from datetime import datetime, timedelta
from pathlib import Path

HOURS = 40 * 24
SITES = {"harbour": 900, "hill": 500}  # the usual demand


def main() -> None:
    rng = random.Random(0)
    weather = dict.fromkeys(SITES, 0.0)
    with (Path(__file__).parent / "demand.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["time", "site", "temperature", "demand"])
        for hour in range(HOURS):
            time = datetime(2025, 3, 1) + timedelta(hours=hour)
            angle = 2 * math.pi * time.hour / 24
            for site, usual in SITES.items():
                weather[site] = 0.97 * weather[site] + rng.gauss(0, 0.4)
                temperature = 9 - 4 * math.cos(angle - 0.8) + weather[site]
                demand = usual * (1 - 0.2 * math.cos(angle) - 0.12 * math.cos(2 * angle - 1)) - 8 * (temperature - 9)
                writer.writerow([f"{time:%Y-%m-%d %H:%M}", site, f"{temperature:.1f}", round(rng.gauss(demand, 10))])


if __name__ == "__main__":
    main()
