"""The model that users hold in their own programs.

`loading` makes a `model.LanguageModel` from files or from transformers, and writes it back. A call of that model checks
its arguments in `inputs`, lays them out on the user's mesh, and then runs the trainer's forward pass.
"""
