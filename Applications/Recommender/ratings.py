"""Write 40,000 made-up ratings from 1 to 5, which follow from four hidden tastes of each user, plus noise."""

from pathlib import Path

import numpy as np

USERS, ITEMS, RATINGS = 500, 300, 40_000


def main() -> None:
    path = Path(__file__).parent / "data" / "ratings.csv"
    if path.exists():
        print(f"{path} is already there, and is left as it is")
        return
    random = np.random.default_rng(0)
    liking = random.standard_normal((USERS, 4)) @ random.standard_normal((4, ITEMS)) / 2
    user, item = np.divmod(random.choice(USERS * ITEMS, RATINGS, replace=False), ITEMS)
    rating = np.clip(np.rint(3 + liking[user, item] + random.normal(0, 0.3, RATINGS)), 1, 5)
    path.parent.mkdir(exist_ok=True)
    np.savetxt(path, np.column_stack([user, item, rating]), "%d", ",", header="user,item,rating", comments="")


if __name__ == "__main__":
    main()
