"""Generation over a cache that is split along the sequence.

`request` checks a call, and `batches` sorts its prompts into batches of a few shapes. For each batch, `prefill` runs
the ordinary sharded forward pass, whose keys stay on the devices that computed them. `decode` then loops on the
devices. Each of its steps runs one token of every sample through the `weights` with a decoding `context`, which sends
the queries to the `cache`, and `sampling` draws the next. `engine` drives all that from the host, on the `terms` that
all processes agree on, and `layout` says what lies where.
"""

from jaxcp.generation.engine import Answer, generate
from jaxcp.generation.request import PromptError

__all__ = ["Answer", "PromptError", "generate"]
