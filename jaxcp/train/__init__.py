"""The trainer. `python -m jaxcp.train --config FILE` runs it."""
