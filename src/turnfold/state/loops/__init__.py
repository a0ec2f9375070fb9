"""Loop detection.

`steps` reads one call and its result. `watch` follows a stream of them on a `trail`, and looks for
patterns within the `limits` that each tool is given. `detector` is the public face: on its own, or
in `watched`, over a context's log.
"""

from turnfold.state.loops.detector import LoopDetector
from turnfold.state.loops.trail import Verdict
from turnfold.state.loops.watched import Loops, LoopSource, Watched

__all__ = ["LoopDetector", "LoopSource", "Loops", "Verdict", "Watched"]
