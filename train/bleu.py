"""Translate validation pairs, and score the translations with sacreBLEU."""

from itertools import islice
from typing import Any

from ..configs import Config
from ..data import Corpus
from ..data.tokenizer import Words
from ..infer import Model
from ..parallel.mesh import Mesh


def bleu(model: Model, corpus: Corpus, config: Config, mesh: Mesh) -> dict[str, Any]:
    """Over all datasets together, and over pairs that are too long for a row as well. The ranks share them out."""
    from sacrebleu.metrics.bleu import BLEU

    pairs = []
    for dataset in corpus.datasets:
        left = config.eval.tokens or float("inf")
        for pair in dataset.records("valid"):
            pairs.append(pair)
            if (left := left - len(pair["target"]) - 1) <= 0:
                break
    own, decode = list(islice(pairs, mesh.rank, None, mesh.world.size)), model.tokenizer.decode
    # A source that outruns a table of learned positions counts as translated to nothing.
    sources = [pair["source"] if len(model.framed(pair["source"])) <= model.longest else [] for pair in own]
    found = model.search(sources, None, config.eval.beams, config.eval.length_penalty)
    texts = mesh.gather([(decode(ids), decode(pair["target"])) for ids, pair in zip(found, own, strict=True)])
    translations, references = zip(*(pair for share in texts for pair in share), strict=True)
    if isinstance(model.tokenizer, Words):
        # Two unknown words are not a match.
        references = [text.replace(Words.UNKNOWN, "UNKNOWNREFERENCE") for text in references]
        translations = [text.replace(Words.UNKNOWN, "UNKNOWNTRANSLATION") for text in translations]
    metric = BLEU()
    score = metric.corpus_score(translations, [references]).score
    return {"bleu": score, "bleu_signature": str(metric.get_signature()), "pairs": len(pairs)}
