"""Which keyword, if any, a clip is taken to hold."""

import math

from nnlm.backend.device import HostArray

_THRESHOLD = math.log(0.5)


def spotted(peaks: HostArray, none: int) -> int:
    """The keyword with the highest peak, if that is over one half; otherwise the class `none`.

    `peaks` are each class's highest log-posterior in the clip.
    """
    keywords = peaks.copy()
    keywords[none] = -math.inf
    return int(keywords.argmax()) if keywords.max() > _THRESHOLD else none
