import sys

from jaxcp.cli import app

app(["train", *sys.argv[1:]], prog_name="python -m jaxcp")
