"""The requests of the jobs that run a trained model."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, final

from nnlm.api.requests.base import Count, Number, Option, Request


@final
@dataclass(frozen=True)
class GenerateRequest(Request):
    """Sample sentences from a language model, one a line.

    Example:
      nnlm generate exp/ptb --prompt "the market" --top-p 0.9 --seed 1
    """

    count: Annotated[int, Count("Sentences.", flags=["-n", "--count"])] = 1
    _: KW_ONLY
    prompt: Annotated[str, Option("What each sentence starts with.", "TEXT")] = ""
    seed: Annotated[int | None, Count("It fixes the text; by default, a new one.", least=0)] = None
    temperature: Annotated[float, Number("Below 1 favours likely words; 0 takes the likeliest.", least=0)] = 1
    top_k: Annotated[int | None, Count("Draw from the K likeliest symbols.", "K")] = None
    top_p: Annotated[float, Number("Draw from the likeliest symbols that together reach P.", "P")] = 1
    max_tokens: Annotated[int, Count("Cut a sentence after N symbols.")] = 200
