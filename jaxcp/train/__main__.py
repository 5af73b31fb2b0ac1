from jaxcp.cli import train_app

train_app(prog_name="python -m jaxcp.train")
