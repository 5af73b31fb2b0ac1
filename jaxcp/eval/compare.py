"""`jaxcp compare` runs one model in jaxcp and one in transformers on the same tokens, and compares their logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcp._arrays import to_host
from jaxcp._errors import InputError, RunError
from jaxcp._terminal import say
from jaxcp.data.config import Reading
from jaxcp.data.corpus import ids_of
from jaxcp.data.dataset import tokenised
from jaxcp.data.listing import list_files
from jaxcp.eval.subject import Subject
from jaxcp.hf.stored import StoredModel, open_stored
from jaxcp.hf.tensors import import_torch, open_tensors

_COLUMNS = ("tokens", "max diff", "mean diff", "loss", "their loss", "perplexity", "theirs")


class Samples(NamedTuple):
    files: Sequence[str] | None  # None is Python's standard library
    column: str | None
    number: int
    length: int


def compare(
    ours: str, theirs: str, prompts: Sequence[str], samples: Samples | None, tolerance: float, context: int
) -> None:
    torch = import_torch("compare")
    subject = Subject(ours, context)
    texts = [_prompt(subject, prompt) for prompt in prompts] + (_sampled(subject, samples) if samples else [])
    longest = max(map(len, texts))
    subject.architecture.check_length(longest, "the longest text's tokens")
    oracle = _open_in_transformers(theirs, subject, subject.tokenizer.decode(texts[0][len(subject.opening) :]))

    say(f"{subject.name} in jaxcp, beside {theirs} in transformers; float32")
    say("".join(f"{column:>12}" for column in _COLUMNS) + "  text")
    differences = []
    with subject.running() as model, torch.no_grad():
        for ids in texts:
            # Later tokens are unseen, so filling up to one length changes nothing and saves compiles.
            logits = to_host(model(np.pad(ids, (0, longest - len(ids)))[None]))[0, : len(ids)]
            targets = torch.tensor(ids, dtype=torch.long)
            both = torch.tensor(logits), oracle(targets[None], use_cache=False).logits[0]
            gaps = (both[0] - both[1]).abs()
            losses = [torch.nn.functional.cross_entropy(x[:-1], targets[1:]) for x in both]
            differences.append(gaps.max().item())
            figures = f"{len(ids):12,}{gaps.max():12.2e}{gaps.mean():12.2e}" + "".join(f"{x:12.5f}" for x in losses)
            say(f"{figures}{''.join(f'{x.exp():12.6g}' for x in losses)}  {subject.tokenizer.decode(ids[:40])[:40]!r}")

    if not (worst := np.max(differences)) <= tolerance:
        raise RunError(
            f"logits differ by up to {worst:.2e}, past --tolerance={tolerance:g}. If they should agree, export the "
            "same step again, in float32."
        )
    say(f"logits agree within {worst:.2e}")


def _prompt(subject: Subject, text: str) -> np.ndarray:
    if len(ids := subject.encode(text, special_tokens=True)) < 2:
        raise InputError(f"--prompt={text!r} is under 2 tokens, so it has no loss; give a longer one.")
    return ids


def _sampled(subject: Subject, samples: Samples) -> list[np.ndarray]:
    """Takes samples that are evenly spread over the tokens. A sample is shorter only if its document is."""
    listing, vocab_size = list_files(samples.files, "--text"), subject.architecture.vocab_size
    corpus = tokenised(listing, Reading(column=samples.column), subject.tokenizer, vocab_size, None).cache.corpus
    bounds, texts = np.append(0, corpus.documents["end"]), {}
    for offset in np.arange(samples.number) * bounds[-1] // samples.number:
        first, end = bounds[bounds.searchsorted(offset, side="right") - 1 :][:2]
        start = max(first, min(offset, end - samples.length))
        opening = subject.opening if start > first else subject.opening[:0]
        texts[start] = np.append(
            opening, ids_of(corpus.tokens[start : min(start + samples.length - len(opening), end)])
        )
    if len(texts) < samples.number:
        say(f"note: the text is too short for {samples.number} different samples, and gives {len(texts)}.")
    return list(texts.values())


def _open_in_transformers(name: str, subject: Subject, first_text: str) -> Any:
    import transformers

    vocab_size = subject.architecture.vocab_size
    stored = open_stored(name)
    repository = stored.files
    if (size := stored.architecture.vocab_size) != vocab_size:
        raise InputError(f"{name!r} has vocab_size={size} and ours has {vocab_size}; compare with its own export.")
    model = _in_transformers(stored)
    # Both sides get jaxcp's tokens, so the logits would hide that transformers tokenises differently.
    if (repository.folder / "tokenizer.json").is_file():
        tokenizer = transformers.AutoTokenizer.from_pretrained(repository.folder, trust_remote_code=False)
        ours = subject.tokenizer.encode([first_text], parse=True)[0]
        if tokenizer(first_text, verbose=False).input_ids != ours.tolist():
            say(f"note: AutoTokenizer cuts the first text into other tokens; use the tokenizer.json of {subject.name}.")
    return model


def _in_transformers(stored: StoredModel) -> Any:
    import torch
    import transformers

    repository = stored.files
    name = repository.name
    if stored.base:
        return _in_peft(stored, stored.base)
    open_tensors(repository)  # fetches the weights, and names a damaged file
    transformers.logging.disable_progress_bar()
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            repository.folder,
            dtype=torch.float32,
            attn_implementation="eager",
            trust_remote_code=False,
            ignore_mismatched_sizes=True,  # so that they are in the report
            output_loading_info=True,
        )
    except Exception as error:  # its checks of a config raise types of their own
        raise InputError(f"transformers cannot load {name!r} ({' '.join(str(error).split())[:300]}).") from None
    if unfit := sorted(map(str, (*report["missing_keys"], *report["mismatched_keys"]))):
        raise InputError(
            f"{name!r} has no fitting tensor for {unfit[0]}, so transformers made one up; export it again."
        )
    return model


def _in_peft(stored: StoredModel, base: StoredModel) -> Any:
    try:
        import peft
    except ImportError:
        raise InputError(f"{stored.files.name!r} is an adapter, which only PEFT applies; `pip install peft`.") from None
    model = _in_transformers(base)
    if base.adapter:
        model = model.merge_and_unload()
    if stored.architecture.vocab_size != base.architecture.vocab_size:
        model.resize_token_embeddings(stored.architecture.vocab_size, mean_resizing=False)
    return peft.PeftModel.from_pretrained(model, stored.files.folder)
