"""Loop detection.

`calls` and `results` read one step. `watch` follows a stream of them on a `trail`, looks for
`patterns` with as much `patience` as each tool is given, and keeps a `tally` of what it found.
`detector` is the public face: on its own, or in `watched`, over a context's log.
"""

from turnfold.state.loops.detector import LoopDetector
from turnfold.state.loops.trail import Verdict
from turnfold.state.loops.watched import Loops, LoopSource, Watched

__all__ = ["LoopDetector", "LoopSource", "Loops", "Verdict", "Watched"]
