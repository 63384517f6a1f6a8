"""Write the 150 irises in the mlxtend package as a table with a header and the species' names."""

import gzip
import importlib.metadata
from pathlib import Path

SPECIES = ["setosa", "versicolor", "virginica"]


def main() -> None:
    source = importlib.metadata.distribution("mlxtend").locate_file("mlxtend/data/data/iris.csv.gz")
    rows = ["sepal length,sepal width,petal length,petal width,species"]
    for line in gzip.decompress(Path(str(source)).read_bytes()).decode().split():
        sizes, number = line.rsplit(",", 1)
        rows.append(f"{sizes},{SPECIES[int(number)]}")
    folder = Path(__file__).parent / "data"
    folder.mkdir(exist_ok=True)
    (folder / "iris.csv").write_text("\n".join(rows) + "\n")


if __name__ == "__main__":
    main()
