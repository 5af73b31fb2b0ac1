"""The model families. A class gives the config keys, the layers and the Hugging Face tensor names of one.

Every class in this folder's modules that has `class_in_transformers` is a family.
"""

from importlib import import_module
from inspect import getmembers, isclass
from pkgutil import iter_modules

from jaxcp.models.architecture import Architecture

FAMILIES: dict[str, type[Architecture]] = {
    family.model_fields["model_type"].default: family
    for module in iter_modules(__path__, prefix=f"{__name__}.")
    for _, family in getmembers(import_module(module.name), isclass)
    if issubclass(family, Architecture) and hasattr(family, "class_in_transformers")
}
# Maps the type of each multimodal model to that of its text tower, where its config names none.
TEXT_TOWERS = {family.multimodal_type: name for name, family in FAMILIES.items() if family.multimodal_type}
