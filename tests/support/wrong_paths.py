"""Generated uploads, and the wrong paths by which a model might ask for them."""

import random
import uuid

STEMS = [
    *["sales", "sales_2023", "sales_2024", "Customer List", "customers", "orders", "order_items"],
    *["train", "test", "iris", "Q3 report (final)", "weather-daily", "données", "売上データ"],
    *["inventory", "employeeSalaries", "log", "survey_results", "prices", "o'brien notes"],
]
EXTENSIONS = [".csv", ".csv", ".xlsx", ".json", ".parquet", ".tsv", ".pdf"]
FOLDERS = ["/home/user/", "/mnt/data/", "./", "", "~/", "/tmp/uploads/", "data/", "C:\\Users\\me\\"]


def _typo(rng, stem):
    at = rng.randrange(len(stem) - 1)
    a, b, rest = stem[at], stem[at + 1], stem[at + 2 :]
    letter = rng.choice("abcdefghijklmnopqrstuvwxyz")
    return stem[:at] + rng.choice([b + a, b, a + a + b, letter + b]) + rest


SLIPS = {
    "folder": lambda rng, stem, ext, id_: stem + ext,
    "own id": lambda rng, stem, ext, id_: f"{id_}__{stem}{ext}",
    "only the id": lambda rng, stem, ext, id_: id_,
    "invented id": lambda rng, stem, ext, id_: f"{_id(rng)}_{stem}{ext}",
    "case": lambda rng, stem, ext, id_: rng.choice([str.upper, str.title])(stem + ext),
    "punctuation": lambda rng, stem, ext, id_: stem.translate(str.maketrans(" _-", "_- ")) + ext,
    "typo": lambda rng, stem, ext, id_: _typo(rng, stem) + ext,
    "id and typo": lambda rng, stem, ext, id_: f"{id_}__{_typo(rng, stem)}{ext}",
    "extension": lambda rng, stem, ext, id_: stem + rng.choice(["", ".txt", ".xls", ext * 2]),
    "extra word": lambda rng, stem, ext, id_: stem + rng.choice(["_data", "_file", " (1)"]) + ext,
}


def _id(rng):
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))


def trials(workspace, seed, each):
    """Uploads files, then yields each kind of slip, the advice and whether it is right."""
    rng = random.Random(seed)
    files = [(stem, rng.choice(EXTENSIONS), _id(rng)) for stem in STEMS]
    paths = workspace.update_uploaded_files(f"{id_}__{stem}{ext}" for stem, ext, id_ in files)
    for kind, slip in SLIPS.items():
        for _ in range(each):
            place = rng.randrange(len(files))
            wrong = paths[place]
            while wrong in paths:
                wrong = rng.choice(FOLDERS) + slip(rng, *files[place])
            error = FileNotFoundError(2, "No such file or directory", wrong)
            advice = workspace.generate_error_recovery_context(error)
            named = sorted((advice.index(path), path) for path in paths if path in advice)
            yield kind, advice, bool(named) and named[0][1] == paths[place]
