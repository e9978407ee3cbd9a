"""Loads a checkpoint together with adapters, which are checked before any weight is read."""

import dataclasses
import itertools
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from moe_jax.checkpoints import conversion
from moe_jax.checkpoints.adapters.factors import Factors
from moe_jax.checkpoints.adapters.files import load_adapters
from moe_jax.checkpoints.loading import LoadPlan, abstract_model
from moe_jax.checkpoints.sources import Source
from moe_jax.checkpoints.weights import Part, Role, StoredWeight, assign
from moe_jax.nn.adapter_merging import layers_to_merge
from moe_jax.nn.adapter_sites import Site
from moe_jax.quant.layouts import Format


class AdaptedPlan(LoadPlan):
    """A plan whose model has the adapters and routing biases of a file or a PEFT folder.

    With `merge`, each change is added to the stored values as they are read. So a weight is
    quantized only once, calibration sees the adapted model, and the model is never whole in memory.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        adapters: str | os.PathLike[str],
        *,
        merge: bool = False,
        **options: Any,
    ):
        if not (Path(name).expanduser().exists() or options.get("random_weights")):
            # Planning downloads the weights.
            shape = {
                key: options[key] for key in options.keys() & {"revision", "num_layers", "mtp"}
            }
            load_adapters(abstract_model(name, **shape), adapters)
        super().__init__(name, **options)
        load_adapters(self.model, adapters)
        sites = itertools.chain(*layers_to_merge(self.model)) if merge else ()
        site_of = {id(site.weight): site for site in sites}
        for index, weight in enumerate(self._weights):
            if isinstance(value := weight.variable.get_value(), jax.Array):  # A routing bias.
                (part,) = weight.parts
                given = _GivenPart(**vars(part), values=np.asarray(value))
                weight = dataclasses.replace(weight, parts=[given])
            elif site := site_of.get(id(weight.variable)):
                weight = dataclasses.replace(weight, parts=_merged_parts(weight, site), stored=None)
                site.attach(None)
            else:
                continue
            self._weights[index] = weight
            assign(weight, conversion.abstract(weight, self.recipe, None), None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _GivenPart(Part):
    values: np.ndarray

    def read(self, source: Source, stored: Format | None = None) -> np.ndarray:
        return self.values


@dataclasses.dataclass(frozen=True, kw_only=True)
class _MergedPart(Part):
    change: Factors
    first_row: int  # The stored row of the change's first output. Readers may narrow `rows`.

    def read(self, source: Source, stored: Format | None = None) -> np.ndarray:
        values, (a, b, scale) = super().read(source), self.change
        start = self.rows.start - self.first_row if self.rows else 0
        return values.astype(np.float32) + scale * (b[:, start : start + len(values)].T @ a.T)


def _merged_parts(weight: StoredWeight, site: Site) -> list[Part]:
    if site.adapter is None:
        return weight.parts
    a, b, scale = Factors.of(site.adapter)
    if weight.role is Role.EXPERTS:
        changes = [Factors(*pair, scale) for pair in zip(a, b, strict=True)]
    else:
        ends = np.cumsum([part.view_shape[0] for part in weight.parts])
        changes = [Factors(a, columns, scale) for columns in np.split(b, ends[:-1], axis=1)]
    return [
        _MergedPart(**vars(part), change=change, first_row=part.rows.start if part.rows else 0)
        for part, change in zip(weight.parts, changes, strict=True)
    ]
