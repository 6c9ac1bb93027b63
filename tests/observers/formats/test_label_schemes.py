import numpy as np
import pytest

from twin.core.errors import InputError
from twin.observers.formats.label_schemes import LabelScheme

# Each scheme's values for core, FLAIR, enhancing and cavity. 0 means that it lacks the class.
VALUES_BY_SCHEME = {
    "brats2024": (1, 2, 3, 4),
    "brats2023": (1, 2, 3, 0),
    "brats2021": (1, 2, 4, 0),
    "decathlon": (2, 1, 3, 0),
    "lumiere": (2, 3, 1, 0),
    "hd-glio": (0, 1, 2, 0),
    "enhancing": (0, 0, 1, 0),
    "2=flair,5=cavity,255=enhancing": (0, 2, 255, 5),
}


def encode_mask(phantom, scheme):
    return np.array([0, *VALUES_BY_SCHEME[scheme]], dtype=np.uint8)[phantom.arrays["mask"]]


@pytest.mark.parametrize("scheme", VALUES_BY_SCHEME)
def test_every_scheme_maps_to_tissue_values(phantom, scheme):
    encoded_mask = encode_mask(phantom, scheme)
    session = phantom.read_session(mask=encoded_mask, sidecar={"labels": scheme})
    np.testing.assert_array_equal(session.mask.labels, phantom.arrays["mask"] * (encoded_mask != 0))
    assert session.mask.known == {
        tissue for tissue, value in enumerate(VALUES_BY_SCHEME[scheme], 1) if value
    }
    assert session.scheme == scheme


def test_mask_digest_depends_on_tissues_not_label_values(phantom):
    def compute_digest(name, actual_scheme, labels):
        return phantom.read_session(
            name, mask=encode_mask(phantom, actual_scheme), labels=labels
        ).digests["mask"]

    no_cavity_class = compute_digest("a", "brats2023", "brats2023")
    assert no_cavity_class == compute_digest("b", "lumiere", "lumiere")
    assert no_cavity_class != compute_digest("c", "brats2023", "brats2024")


def test_scheme_precedence_is_flag_then_sidecar_then_fallback(phantom):
    options = {"mask": encode_mask(phantom, "brats2023"), "fallback_labels": "decathlon"}
    assert phantom.read_session("a", labels="brats2023", **options).scheme == "brats2023"
    assert phantom.read_session("b", **options).scheme == "brats2024"
    assert phantom.read_session("c", sidecar={}, **options).scheme == "decathlon"


def test_scheme_is_never_inferred_from_label_values(phantom):
    with pytest.raises(InputError, match="fit: brats2024, brats2023, decathlon, lumiere;"):
        phantom.read_session("a", mask=encode_mask(phantom, "brats2023"), sidecar={})
    with pytest.raises(InputError, match=r"is empty.*--labels"):
        phantom.read_session("b", mask=np.zeros_like(phantom.arrays["mask"]), sidecar={})


@pytest.mark.parametrize(
    ("actual_scheme", "declared_scheme", "message"),
    [
        ("brats2021", "brats2024", "label 4 would be cavity.*fit: brats2021;"),
        ("lumiere", "brats2023", "label 1 would be non-enhancing.*fit: lumiere;"),
        ("enhancing", "hd-glio", "label 1 would be flair"),
    ],
)
def test_contradicted_scheme_raises_unless_overridden(
    phantom, actual_scheme, declared_scheme, message
):
    mask = encode_mask(phantom, actual_scheme)
    with pytest.raises(InputError, match=message):
        phantom.read_session("a", mask=mask, sidecar={"labels": declared_scheme})
    with pytest.raises(InputError, match=message):
        phantom.read_session("b", mask=mask, sidecar={}, fallback_labels=declared_scheme)
    with pytest.raises(InputError, match=f"{message}.*--override-check label-scheme"):
        phantom.read_session("c", mask=mask, labels=declared_scheme)
    sidecar = {"override_checks": ["label-scheme"]}
    session = phantom.read_session("d", mask=mask, labels=declared_scheme, sidecar=sidecar)
    assert session.scheme == declared_scheme
    assert [f.check for f in session.quality if f.outcome == "warning"] == ["label-scheme"]


def test_enhancing_cavity_is_refused_without_t1n(phantom):
    mask = encode_mask(phantom, "brats2021")
    with pytest.raises(InputError, match="label 4 would be cavity"):
        phantom.read_session(mask=mask, t1n=None, labels="brats2024")


def test_dark_cavity_is_not_classified_as_enhancing(phantom):
    # Bright vessels widen T1c's variance, so the cavity's z-score rises without enhancement.
    t1c = phantom.arrays["t1c"].copy()
    t1c[18:22, 8:36, 8:10] *= 8
    cavity = np.where(phantom.arrays["mask"] == 4, 4, 0).astype(np.uint8)
    assert phantom.read_session(t1c=t1c, mask=cavity).mask.volumes_ml["cavity"] == pytest.approx(
        0.18
    )


def test_label_can_map_to_background(phantom):
    session = phantom.read_session(
        labels=" 4=Background, 3 = enhancing,0=background,2=edema,1=necrosis"
    )
    assert session.scheme == "1=non-enhancing,2=flair,3=enhancing,4=background"
    assert LabelScheme.from_string(session.scheme).name == session.scheme
    assert session.mask.labels.max() == 3
    assert session.mask.volumes_ml["cavity"] is None


@pytest.mark.parametrize(
    "text", ["brats", "1=tumour", "x=flair", "0=flair", "1=flair,1=cavity", "1=background"]
)
def test_malformed_scheme_raises(text):
    with pytest.raises(InputError, match="label scheme"):
        LabelScheme.from_string(text)
