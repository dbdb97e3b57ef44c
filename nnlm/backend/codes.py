"""Numbers that the host and the kernels of both devices agree on."""

from enum import IntEnum
from typing import NamedTuple


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    SIGMOID = 2
    TANH = 3
    GELU = 4  # the tanh form


class Method(IntEnum):
    SGD = 0
    ADAMW = 1
    RPROP = 2


class Status(IntEnum):
    """Entries of the optimizer's float64 status vector."""

    LOSS = 0  # summed since the last update
    COUNT = 1  # targets behind LOSS
    TOTAL_LOSS = 2  # summed since the host last cleared it
    TOTAL_COUNT = 3
    UPDATES = 4  # updates made, for Adam's bias correction
    ACTIVE = 5  # 1 if the current update is to be made
    FAILED_AT = 6  # sticky: the step of the first non-finite loss or gradient, or 0


class Rule(IntEnum):
    """Columns of the float64 table with a row a parameter."""

    RATE_SCALE = 0
    MOMENTUM = 1  # Adam's first beta
    DECAY = 2
    MAX_VALUE = 3  # 0 for no limit
    MAX_NORM = 4  # 0 for no limit
    GROUP = 5  # parameters of a group are clipped by their joint norm; a row number
    SQUARES = 6  # scratch: the squared norm of the group with this row's number
    SCALE = 7  # set by plan_update: what to multiply the summed gradient by


class Piece(IntEnum):
    """Columns of the int64 table that cuts the flat gradient into runs, each within one parameter."""

    START = 0
    STOP = 1
    PARAMETER = 2


class Summary(IntEnum):
    """Columns of what summarize_logits keeps of each frame's logits."""

    MAXIMUM = 0
    EXP_SUM = 1  # of logit - MAXIMUM


class Arrival(IntEnum):
    """Entries of the int32 vector that describes a block of live audio."""

    FEATURES = 0  # its frames of features
    ADVANCE = 1  # the network's frames that it moves on by
    FRAMES = 2  # how many of those are not holes
    POSITION = 3  # of the first of them
    ROW = 4  # of the features: where the first frame's splice starts
    OLDEST = 5  # the first and last rows that are part of the recording
    NEWEST = 6


class Stage(IntEnum):
    """Entries of the row that describes one of a pretrained encoder's layers. Sizes count floats."""

    INPUT = 0  # where it starts among the signals
    HISTORY = 1  # how much of it is from earlier steps
    INPUT_A_STEP = 2
    PLACES = 3  # its first row of places, each of which has the start of a window and of its outputs
    PLACES_A_STEP = 4
    TAPS = 5  # its first tap, which is an offset within a window
    TERMS = 6  # how many taps it has
    WEIGHTS = 7  # where they start, or -1 if it takes the maximum
    CHANNELS = 8  # of its outputs
    WIDTH = 9  # the same with padding


class Lines(IntEnum):
    """Where an operand of a product keeps its lines, each of which has one factor for every term of a sum."""

    ROWS = 0
    COLUMNS = 1
    STRIPS = 2  # packed for the CPU's bfloat16 instructions


class Operand(NamedTuple):
    """A matrix of float32 or bfloat16, for a CPU kernel that is compiled only once for both."""

    address: int
    step: int  # in bytes, from row to row or from strip to strip
    itemsize: int
    lines: Lines
