"""Loop detection.

`signs` reads one call or result, and `watch` finds the patterns in a stream of them. `detector`
is the public face: on its own, or in `watched`, over a context's log.
"""

from turnfold.state.loops.detector import LoopDetector
from turnfold.state.loops.trail import Verdict
from turnfold.state.loops.watched import Loops, LoopSource, Watched

__all__ = ["LoopDetector", "LoopSource", "Loops", "Verdict", "Watched"]
