"""One module for each model type, named after it, that defines `FAMILY`."""

import importlib
import pkgutil

from moe_jax.models.family import Family

FAMILIES: dict[str, Family] = {
    module.name: importlib.import_module(f"{__name__}.{module.name}").FAMILY
    for module in pkgutil.iter_modules(__path__)
}
