"""Label schemes, which map the values of a supplied mask to tissue classes."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from twin.core.errors import InputError
from twin.core.labels import UNDIVIDED_CORE, Tissue

_CORE, _FLAIR, _ENHANCING, _CAVITY = Tissue

LABEL_SCHEMES: Mapping[str, Mapping[int, Tissue]] = {
    "brats2024": {1: _CORE, 2: _FLAIR, 3: _ENHANCING, 4: _CAVITY},
    "brats2023": {1: _CORE, 2: _FLAIR, 3: _ENHANCING},
    "brats2021": {1: _CORE, 2: _FLAIR, 4: _ENHANCING},
    "decathlon": {1: _FLAIR, 2: _CORE, 3: _ENHANCING},
    "lumiere": {1: _ENHANCING, 2: _CORE, 3: _FLAIR},
    "hd-glio": {1: _FLAIR, 2: _ENHANCING},
    "enhancing": {1: _ENHANCING},
}

TISSUE_NAMES: Mapping[Tissue | None, str] = {
    None: "background",
    **{tissue: tissue.scheme_name for tissue in Tissue},
}
_TISSUE_BY_NAME = {name: tissue for tissue, name in TISSUE_NAMES.items()} | {
    "non-enhancing-core": _CORE,
    "necrosis": _CORE,
    UNDIVIDED_CORE: _CORE,
    "edema": _FLAIR,
    "oedema": _FLAIR,
}

# Each of these mask path suffixes is unique to one public collection.
_SCHEME_BY_PATH_PATTERN = {
    r"PatientID_\d+_Timepoint_\d+_tumorMask": "brats2024",
    r"BraTS-GLI-\d{5}-1\d\d-seg": "brats2024",
    r"BraTS-GLI-\d{5}-0\d\d-seg": "brats2023",
    r"RHUH-\d+_\d_segmentations": "brats2023",
    r"BraTS(17|18|19|20|2021)_\w+_seg": "brats2021",
    r"UPENN-GBM-\d+_\d+_(automated_approx_)?segm": "brats2021",
    r"DeepBraTumIA-segmentation/atlas/segmentation/seg_mask": "lumiere",
    r"enhancing_mask": "enhancing",
}

_LABEL_SCHEME_REMEDY = 'Pass --labels SCHEME, or set "labels" in session.json.'
_SCHEME_EXAMPLE = "1=enhancing,2=flair,5=cavity"


@dataclass(frozen=True)
class LabelScheme:
    """A mapping from label values to tissue classes.

    Attributes:
        name: The canonical text form, which `from_string` parses.
        tissues: The class of each non-zero label value. None means background.
    """

    name: str
    tissues: Mapping[int, Tissue | None]

    @property
    def known(self) -> frozenset[Tissue]:
        """The tissue classes whose volumes the scheme determines."""
        tissues = frozenset(filter(None, self.tissues.values()))
        return tissues - {_CORE, _ENHANCING} if self.undivided_core else tissues

    @property
    def undivided_core(self) -> bool:
        return UNDIVIDED_CORE in self.name

    @classmethod
    def from_string(cls, text: str) -> LabelScheme:
        """Parse a scheme name, or pairs such as "1=enhancing,2=flair".

        Raises:
            InputError: If the name is unknown or the pairs are invalid.
        """
        name = text.strip().lower()
        if name in LABEL_SCHEMES:
            return cls(name, LABEL_SCHEMES[name])
        if "=" not in name:
            raise InputError(
                f"{text!r} is not a label scheme. Use one of {', '.join(LABEL_SCHEMES)}, "
                f"or spell it out as in {_SCHEME_EXAMPLE}."
            )
        name = re.sub(r"(?<=[a-z])[ _](?=[a-z])", "-", name)
        pairs = [_parse_pair(pair) for pair in name.split(",") if pair.strip()]
        tissues = {value: tissue for value, tissue in pairs if value or tissue}
        if 0 in tissues or len(dict(pairs)) < len(pairs) or not any(tissues.values()):
            raise InputError(
                f"{text!r} is not a label scheme. Give each value once, name at least one "
                f"tissue and leave 0 as background, as in {_SCHEME_EXAMPLE}."
            )
        tissue_names = (
            {**TISSUE_NAMES, _CORE: UNDIVIDED_CORE} if UNDIVIDED_CORE in name else TISSUE_NAMES
        )
        return cls(
            ",".join(f"{value}={tissue_names[tissues[value]]}" for value in sorted(tissues)),
            tissues,
        )


def _parse_pair(pair: str) -> tuple[int, Tissue | None]:
    value, _, name = (part.strip() for part in pair.partition("="))
    if not re.fullmatch(r"\d{1,5}", value) or name not in _TISSUE_BY_NAME:
        raise InputError(
            f"{pair.strip()!r} cannot be part of a label scheme. Write VALUE=TISSUE as in "
            f"{_SCHEME_EXAMPLE}; the tissues are {', '.join(TISSUE_NAMES.values())}."
        )
    return int(value), _TISSUE_BY_NAME[name]


def get_tissue_by_name(name: str) -> Tissue | None:
    """Return the tissue called `name`. None for background or an unknown name."""
    return _TISSUE_BY_NAME.get(re.sub(r"[ _]", "-", name.strip().lower()))


def infer_scheme_from_path(mask_path: Path) -> str | None:
    """Return the scheme of the collection that `mask_path` identifies, or None."""
    if mask_path.name == "labels.nii.gz" and mask_path.with_name("proxy.nii.gz").exists():
        return "brats2024"  # `twin export` wrote this directory.
    for pattern, scheme in _SCHEME_BY_PATH_PATTERN.items():
        if re.search(rf"(^|/){pattern}\.nii(\.gz)?$", mask_path.as_posix(), re.IGNORECASE):
            return scheme
    return None


def find_compatible_schemes(values: Collection[int]) -> list[str]:
    """Return the names of the built-in schemes that define all of `values`."""
    return [name for name, tissues in LABEL_SCHEMES.items() if set(values) <= set(tissues)]


def format_scheme_remedy(candidates: Collection[str]) -> str:
    """Return the remedy for a label-scheme error, which lists the scheme names in `candidates`."""
    suggestion = (
        f"Schemes that fit: {', '.join(candidates)}" if candidates else "No named scheme fits"
    )
    return (
        f"{_LABEL_SCHEME_REMEDY} {suggestion}; one can also be spelled out, "
        f"as in {_SCHEME_EXAMPLE}."
    )
