"""Every number that shapes a fold, with its reason. None of them is promised to users.

Sizes are in tokens unless they say otherwise. A *share* is of the room that the tools, the system
prompt and the standing context leave. A pair is for a small room and for a large one.
"""

# How much a fold keeps

SMALL_ROOM, LARGE_ROOM = 8_000, 32_000
WORK = 32_000
"""The work at hand is no larger under a larger budget, so most shares are of at most this."""
AUTO_WORK = 20_000
"""Under `auto` a prompt is free to grow between folds, so each may keep less."""
DEPTH = (0.66, 0.61)
"""All that a fold keeps. Deeper folds are rarer and so cheaper, but lose more."""
BESIDE_NEWEST = (0.58, 0.44)  # what it keeps besides a large newest step
FULLEST = 0.95  # a prompt any fuller would be folded again at once
BORROWED = 0.5  # of the room beyond WORK, for text that is to stay whole
LEAST_ROOM = 128  # below this, not even a request's opening and one clipped step fit
LEAST_KEPT = 200  # in a tiny room, the request comes before a deep fold

# The newest steps

WHOLE_STEP = 0.6  # a step up to this size is never clipped
CLIPPED_STEP = (0.4, 0.25)
WHOLE_ASK = 0.85
RECENT_WORK = 0.06  # whole tool steps before the newest. Excerpts serve tool work better
RECENT_TALK = 0.4  # of what is left: whole turns of a chat, which needs its last exchanges
FOR_TASK = (100, 220, 0.125)  # least, usual and share: what a huge newest step leaves the request

# Standing context and state

RULES = 0.6  # rules files, which are clipped only beyond this
OPENING_STEPS = 8  # more messages than this before the first reply are a history, and not rules
MOST_STANDING = 100  # steps that carry tools or settings
COMPACTION = 0.3  # a provider's own
SECTIONS = 0.3  # the ledger and all other state together
ONE_SECTION = 0.2
NOTICES = 0.25
SUMMARY = 0.1

# The thread

OPEN_REQUEST = 0.3
PAST_REQUEST = 0.08  # the first request, once it has been answered
LEAST_REQUEST = 240
ANSWERED_REPLY = (0.1, 0.2)  # the reply that a short request answers, as in "do 2"
KEPT_RESULTS = 0.35  # skills, and results under the rule `keep`
PICTURES = 0.25
WORDS = (0.16, 0.22)  # the openings of the user's messages
DETAIL = (0.025, 0.045)  # everything else in the thread
FINDINGS = 0.2  # on top of that, for remarks that cite their source
SEGMENT_DETAIL = 0.25  # of DETAIL, for one new segment
AFTER_MERGE = 0.75  # a merged thread leaves room for a few more segments
SHORT_REQUEST = 300  # characters. Such a request leans on the reply before it
BARE_ANSWER = 24  # characters. Such an answer means nothing without its question
FIRST_WORDS, CORRECTION = 3, 60
"""So many messages of so few characters stay behind the first request, which they may correct."""
OPENING_CHARACTERS = 110
QUESTION_CHARACTERS = 160
DETAIL_CHARACTERS = {"user": 800, "system": 1_600, "answer": 1_200, "reply": 600, "said": 400}
NOTE_WORTH = {"user": 6, "system": 12, "answer": 20, "reply": 5, "said": 1, "did": 1, "saw": 0.3}
"""What the detail of each kind of note is worth. Notes compete by worth for each token."""
FINDING = 5.0  # how much more a remark is worth when it cites its source
NOTE_HALF_LIFE = 80  # steps
NOTE_OVERHEAD = 8  # its ref, its label and a mark for the gap before it

# The ledger

LEDGER = 0.08
MOST_FILES = 300
MOST_CHECKS = (3, 6)
MOST_TODO = 60

# Excerpts: how far back they are looked for, and how long they stay cached

MOST_CANDIDATES = 600  # messages
FEWEST_CANDIDATES = 60
TOKENS_A_CANDIDATE = 130
LOOK_BACK = 24  # how many times their room is looked into, of results
LASTING_SHARE = 0.65
LASTING_FOLDS = 5
LASTING_ROOM = 0.9  # a lasting layer that would take more of the excerpts' room is chosen anew
LEAST_TO_LAST = 600  # with what stands before it, about the least that providers cache
ESTIMATE_SLACK = 1.25  # more is chosen than fits, since sizes are first estimated from characters
CHARACTERS_A_TOKEN = 3.3

# Excerpts: what is likely to be used again. Halving or doubling one of these changes little.

HALF_LIFE = 30  # steps
SAID = 1.5  # a name in prose, against one in a call
SEEN = 0.03  # a name in a recent result
SEEN_PATH = 0.4
MANY_NAMES = 30  # a text with this many says half as much of each
WRITTEN = 1.5  # a file that a call writes, against one that it reads
ANY_LINE = 0.01
FILE_LINE = 0.05  # a line of a file in focus
MOST_FOCUS, DIMINISHING = 3.0, 0.7  # further uses of a file or a command add less and less
IN_FOCUS = 0.5
EDITING = 1.5  # how much more a line counts when its file is being edited
OWN_LINE = 3.0  # and when the agent wrote it
SHORT_RESULT, USUAL_RESULT, BREVITY = 300, 1_300, 0.25
"""A line counts more in a short result, since the agent asked for just that piece."""
NEWEST_OF_TOOL = 0.4  # such as the error being chased
POINTED_AT = 2.0  # a result that a newer one only refers to
SPENT = 0.3  # a step of a finished subtask
STEP, STEP_HALF_LIFE = 0.3, 8  # knowing that a step was taken
VALUE = 3.0  # a whole path or command
PATH = CHECK = 2.0  # in a step's line: a path against other names, and a check against other steps
LONG_PATH = 30  # characters. Such a path is spelled out once, and then goes by its end
NAME = 0.5  # a name in an excerpt, against one in a step's line
ANY_NAME, FRESH = 0.02, 0.08  # a name that the prompt lacks, in a step's line and in an excerpt
WARM, MOST_HEAT = 0.2, 2.0
HOT_COMPANY = 4.0  # a line among names in use is likelier to be used itself
UNBROKEN = 1.2  # a passage beside one that is chosen
TITLE, GAP = 19, 10  # with a penalty that keeps excerpts from crumbling
HOPE = 12.0  # the most lines' worth that one passage is expected to bring
TYPICAL_PASSAGE = 50
NEAR_ENOUGH = 0.98  # a bid this close to the best is taken without checking the others
MOST_MISSES = 20  # choosing ends after this many bids were too large

# When a fold pays

CALLS_AHEAD = 10  # how many more calls a saving is counted for
MISSED = 12_000  # what a fold's omissions are expected to cost, in plain input tokens
LEAST_GAIN = 1.25  # a prompt is not folded unless it is this many times what a fold keeps


def share(pair: tuple[float, float], room: int) -> float:
    """The figure of a pair that holds for this room."""
    largeness = min(1.0, max(0.0, (room - SMALL_ROOM) / (LARGE_ROOM - SMALL_ROOM)))
    return pair[0] + (pair[1] - pair[0]) * largeness
