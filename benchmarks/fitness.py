"""A synthetic fitness table, so that the pipeline runs with no download."""

from pathlib import Path

import numpy as np
import pandas as pd


def make_fitness_table(row_count: int = 2000, seed: int = 0) -> pd.DataFrame:
    """Generate features, and a target that marks the top 40% of a noisy score of them."""
    rng = np.random.default_rng(seed)
    age = rng.integers(18, 80, row_count)
    height = rng.integers(150, 200, row_count)
    weight = rng.integers(45, 120, row_count)
    heart_rate = rng.normal(70, 12, row_count).clip(45, 119).round(1)
    pressure = rng.normal(120, 15, row_count).clip(90, 171).round(1)
    sleep = rng.normal(7.5, 1.5, row_count).clip(4, 12).round(1)
    nutrition = rng.uniform(0, 10, row_count).round(2)
    activity = rng.uniform(1, 5, row_count).round(2)
    smokes = rng.random(row_count) < 0.45
    is_male = rng.random(row_count) < 0.5

    body_mass_index = weight / (height / 100) ** 2
    score = (
        0.95 * activity
        + 0.3 * nutrition
        - 1.7 * smokes
        - 0.035 * age
        + 0.25 * sleep
        - 0.07 * np.abs(body_mass_index - 23)
        - 0.015 * (heart_rate + pressure)
        + 0.6 * is_male
        + 0.85 * rng.logistic(size=row_count)
    )
    is_outlier = rng.random(row_count) < 0.01
    is_yes_no_format = rng.random(row_count) < 0.6
    return pd.DataFrame(
        {
            "age": age,
            "height_cm": height,
            "weight_kg": np.where(is_outlier, rng.choice([30, 200, 220, 250], row_count), weight),
            "heart_rate": heart_rate,
            "blood_pressure": pressure,
            "sleep_hours": np.where(rng.permutation(row_count) < 0.08 * row_count, np.nan, sleep),
            "nutrition_quality": nutrition,
            "activity_index": activity,
            "smokes": np.array(["0", "1", "no", "yes"])[smokes + 2 * is_yes_no_format],
            "gender": np.where(is_male, "M", "F"),
            "is_fit": (score > np.quantile(score, 0.6)).astype(int),
        }
    )


if __name__ == "__main__":
    sample = Path(__file__).parents[1] / "data" / "raw" / "fitness_sample.csv"
    make_fitness_table().to_csv(sample, index=False, lineterminator="\n")
