"""Ten small tasks with checked answers: seven on data, and three on code.

They were fixed before the agent was tuned, and stay fixed, so that scores can be compared.
"""

import re
from dataclasses import dataclass, field

SALES = """region,product,units,price
North,tea,12,3.5
South,tea,7,3.5
North,coffee,20,5.0
East,cocoa,9,4.0
South,coffee,31,5.0
East,tea,4,3.5
West,cocoa,15,4.0
North,cocoa,2,4.0
West,coffee,17,5.0
"""
PATIENTS = """id,age,ward
1,34,A
2,,B
3,58,A
4,71,C
5,,A
6,45,B
7,29,C
8,63,A
"""
INVOICES = """Kunde;Betrag
Adler;120,50
Berger;80,25
Conrad;310,00
Dorn;45,75
"""
VISITS = """{"page": "home", "seconds": 12}
{"page": "pricing", "seconds": 48}
{"page": "docs", "seconds": 95}
{"page": "pricing", "seconds": 33}
{"page": "home", "seconds": 7}
"""
CHECK = "python check.py"


@dataclass
class Task:
    """A task on data has `answers` to find. One on code has a `proof`, kept from the model."""

    request: str
    files: dict[str, str]
    answers: list[float | str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)
    proof: str = ""

    def is_answered_by(self, reply):
        """Whether it has each answer, with numbers within 0.05, and none of the wrong words."""
        found = re.findall(r"\d+(?:\.\d+)?", re.sub(r"(?<=\d),(?=\d{3})", "", reply))

        if len(found) > 10:  # a copy of the data holds the answer too, but does not give it
            return False

        def has(wanted):
            if isinstance(wanted, str):
                return wanted.lower() in reply.lower()
            return any(abs(float(number) - wanted) <= 0.05 for number in found)

        return all(map(has, self.answers)) and not any(map(has, self.wrong))


TASKS = {
    "sum": Task("What is the total of the units column in sales.csv?", {"sales.csv": SALES}, [117]),
    "mean with gaps": Task(
        "What is the mean age in patients.csv?", {"patients.csv": PATIENTS}, [50]
    ),
    "filter": Task(
        "How many units of coffee were sold, according to sales.csv?", {"sales.csv": SALES}, [68]
    ),
    "group": Task(
        "Which region sold the most units in sales.csv? Name only that region.",
        {"sales.csv": SALES},
        ["South"],
        wrong=["North", "East", "West"],
    ),
    "two questions": Task(
        "What is the lowest age in patients.csv, and what is the highest?",
        {"patients.csv": PATIENTS},
        [29, 71],
    ),
    "European CSV": Task(
        "What is the total of the Betrag column in invoices.csv?",
        {"invoices.csv": INVOICES},
        [556.5],
    ),
    "JSON Lines": Task(
        "What is the total of seconds in visits.jsonl?", {"visits.jsonl": VISITS}, [195]
    ),
    "write a function": Task(
        f"Write the file shapes.py with a function area(width, height) that returns the area of a "
        f"rectangle. `{CHECK}` must pass.",
        {"check.py": "from shapes import area\n\nassert area(2, 3) == 6\n"},
        proof="from shapes import area; assert (area(4, 5), area(0, 9)) == (20, 0)",
    ),
    "fix an operator": Task(
        f"The function add in calc.py has a bug. Fix the file. `{CHECK}` must pass.",
        {
            "calc.py": "def add(a, b):\n    return a - b\n",
            "check.py": "from calc import add\n\nassert add(2, 3) == 5, 'add(2, 3) must be 5'\n",
        },
        proof="from calc import add; assert (add(10, 4), add(-1, 1)) == (14, 0)",
    ),
    "fix an edge case": Task(
        f"The function mean in stats.py must return 0 for an empty list. Fix the file. "
        f"`{CHECK}` must pass.",
        {
            "stats.py": "def mean(numbers):\n    return sum(numbers) / len(numbers)\n",
            "check.py": "from stats import mean\n\nassert mean([]) == 0\nassert mean([3]) == 3\n",
        },
        proof="from stats import mean; assert (mean([]), mean([1, 2, 6])) == (0, 3)",
    ),
}
