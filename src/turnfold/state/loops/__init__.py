"""Loop detection.

`steps` reads one call and its result. `patterns` follows a stream of them, and looks for loops
within the `limits` that each tool is given. `detector` is the public face: over a context's log,
or on its own.
"""

from turnfold.state.loops.detector import LoopDetector, Loops, LoopSource, Watched, refusal
from turnfold.state.loops.patterns import Verdict

__all__ = ["LoopDetector", "LoopSource", "Loops", "Verdict", "Watched", "refusal"]
