"""The plug-in API: the data types and protocols that all layers share.

A plug-in implements `Observer`, `ProcessModel` or `Assimilator`, and imports from here. Arrays are
indexed (x, y, z), positions are in RAS mm, volumes are in mL and times are in days. An unknown
value is None, never zero.
"""

from twin.core.errors import DamageError, InputError, StoreError, TwinError
from twin.core.grid import Grid, Volume
from twin.core.labels import Segmentation, Tissue
from twin.core.parametric import Member, Parameter, Parametric, mean_proposal
from twin.core.protocols import (
    Assimilator,
    ModelInfo,
    Observer,
    ProcessModel,
    Remembering,
    Selective,
)
from twin.core.scan import SEQUENCES, Memory, Observation, Scan
from twin.core.state import Forecast, Prior, Proposal, State
from twin.core.treatment import Treatment

__all__ = [
    "SEQUENCES",
    "Assimilator",
    "DamageError",
    "Forecast",
    "Grid",
    "InputError",
    "Member",
    "Memory",
    "ModelInfo",
    "Observation",
    "Observer",
    "Parameter",
    "Parametric",
    "Prior",
    "ProcessModel",
    "Proposal",
    "Remembering",
    "Scan",
    "Segmentation",
    "Selective",
    "State",
    "StoreError",
    "Tissue",
    "Treatment",
    "TwinError",
    "Volume",
    "mean_proposal",
]
