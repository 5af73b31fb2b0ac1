"""What a layer sees equals a dense mask that follows each token's path, for the trainer and for a loaded model."""

import numpy as np
import pytest

from jaxcp import masks
from jaxcp.attn.checks import checked_mask
from jaxcp.attn.masks import Labels
from jaxcp.data.batches import Batches, Purpose, Rows
from jaxcp.data.config import DataConfig
from jaxcp.data.corpus import Corpus
from jaxcp.data.sharing import Sharing
from jaxcp.models.families.llama4 import Llama4
from jaxcp.models.families.mistral import Mistral
from jaxcp.models.visibility import LocalSpan
from jaxcp.parallel.batch import visibility_of
from jaxcp.runtime.inputs import checked_inputs
from tests.training.helpers import SIZES

LENGTH, WINDOW = 64, 4
INDEX = np.arange(LENGTH)
SLIDING = Mistral(**SIZES, sliding_window=WINDOW)
CHUNKED = Llama4(**SIZES, attention_chunk_size=WINDOW, head_dim=8)
LAYERS = {"full_attention": SLIDING, "sliding_attention": SLIDING, "chunked_attention": CHUNKED}


def derived(visibility, ids, kind):
    mask = visibility.of_layer(kind, LAYERS[kind].window(kind))
    queries = Labels(ids, INDEX[None], *mask.key_range).map(lambda x: np.asarray(x)[0, :, None])
    keys = Labels(ids, INDEX[None], *mask.query_range).map(lambda x: np.asarray(x)[0, None])
    return checked_mask(mask.is_causal, mask.local_window_size).visible(queries, keys)


def along_paths(parents, ids, kind):
    visible = np.zeros((LENGTH, LENGTH), bool)
    for token in INDEX[ids[0] >= 0]:
        path = [token]
        while parents[path[-1]] >= 0:
            path.append(parents[path[-1]])
        seen = {
            "full_attention": LENGTH,
            "sliding_attention": WINDOW,
            "chunked_attention": (len(path) - 1) % WINDOW + 1,
        }
        visible[token, path[: seen[kind]]] = True
    return visible


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("has_trees", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_a_layer_sees_its_part_of_each_tokens_path(kind, has_trees, seed):
    rng = np.random.default_rng(seed)
    prompt = rng.integers(0, 256, 25)
    documents = [np.append(prompt[: rng.integers(19, 26)], rng.integers(0, 256, rng.integers(2, 7))) for _ in range(4)]
    span = LocalSpan(WINDOW, is_chunk=kind == "chunked_attention")
    sharing = Sharing((span,)) if has_trees else None
    rows = Rows(Corpus.of(documents), DataConfig(seq_len=LENGTH), purpose=Purpose(None, sharing))
    batch = Batches([rows], [1], 1, seed=0).read(1)
    depths = batch.positions[0]
    parents = [max(INDEX[:token][depths[:token] == depths[token] - 1], default=-1) for token in INDEX]
    assert any(0 <= parent < token - 1 for token, parent in enumerate(parents)) == has_trees

    expected = along_paths(parents, batch.segment_ids, kind)
    np.testing.assert_array_equal(derived(visibility_of(batch, INDEX, span), batch.segment_ids, kind), expected)
    mask = masks.tree(np.int32([parents])) if has_trees else {}
    inputs = checked_inputs(LAYERS[kind], batch.tokens, batch.segment_ids, None, **mask)
    np.testing.assert_array_equal(derived(inputs.visibility(LAYERS[kind]), batch.segment_ids, kind), expected)


@pytest.mark.parametrize("kind", LAYERS)
def test_under_a_mask_that_is_not_causal_a_local_layer_limits_only_the_past(kind):
    ids = np.zeros((1, LENGTH), np.int32)
    inputs = checked_inputs(LAYERS[kind], ids, ids, None, **masks.prefix_lm(INDEX[None] < 11))
    query = INDEX[:, None]
    oldest = {"full_attention": 0, "sliding_attention": query - WINDOW + 1, "chunked_attention": query - query % WINDOW}
    expected = (np.maximum(query, 10) >= INDEX) & (oldest[kind] <= INDEX)
    np.testing.assert_array_equal(derived(inputs.visibility(LAYERS[kind]), ids, kind), expected)
