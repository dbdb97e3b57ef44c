"""`nnlm align`: a CTM of the transcripts' words, from an nnlm model or another recognizer's scores."""

from collections.abc import Iterator
from pathlib import Path

from nnlm.api.predicting import word_times
from nnlm.api.recognizers import loaded, model_and_inputs, output_seconds, read_alphabet
from nnlm.data.speech.sources import check_one_stdin
from nnlm.data.speech.targets import plain_files
from nnlm.errors import InputError
from nnlm.formats.ctm import CtmWord, ctm_lines
from nnlm.formats.nbest import read_sentences
from nnlm.formats.text import display_name
from nnlm.outputs import check_suffix, open_output
from nnlm.requests.base import as_paths, takes
from nnlm.requests.searching import AlignRequest
from nnlm.search.align import align_scores
from nnlm.search.ctc.scores import from_files


@takes(AlignRequest)
def write_word_times(request: AlignRequest) -> None:
    """Write the words' times as CTM, as `nnlm align` does."""
    checkpoint, data = model_and_inputs(request)
    model = None if checkpoint is None else loaded(checkpoint, request)
    check_suffix(output := Path(request.output), "CTM", ".ctm", ".txt")
    with open_output(output, request.allow_pipes) as file:
        for key, words in word_times(model, request) if model else _from_scores(data, request):
            file.write(ctm_lines(key, words, request.channel).encode())


def _from_scores(paths: list[Path], request: AlignRequest) -> Iterator[tuple[str, list[CtmWord]]]:
    references, tokens = as_paths(request.references), Path(request.tokens or "")
    check_one_stdin([*paths, *references, tokens])
    alphabet, transcripts = read_alphabet(tokens, request), dict[str, str]()
    for file in plain_files(references):
        if repeated := transcripts.keys() & (more := read_sentences(file)):
            raise InputError(
                f"{display_name(file)}: an earlier file has {min(repeated)!r:.100} too; keep one"
            )
        transcripts |= more
    seconds, where = output_seconds(None, alphabet, request), ", ".join(map(display_name, references))
    utterances = from_files(paths, alphabet, request.probabilities, request.skip_bad, request.allow_pipes)
    return align_scores(utterances, transcripts, where, alphabet, seconds, request.skip_bad)
