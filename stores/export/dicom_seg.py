"""Export of a visit's labels as a DICOM Segmentation that references its source series.

This is the only export with patient identifiers: a PACS needs them to file it with its source.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import highdicom
import numpy as np
from highdicom.spatial import PixelToReferenceTransformer
from pydicom import Dataset
from pydicom.sr.coding import Code

from twin.core.grid import Grid
from twin.core.labels import UNDIVIDED_CORE, Tissue
from twin.stores.export.nifti import NativeLabels

_PRODUCT_NAME = "glioma-twin"
_SERIES_NUMBER = 9001  # above the series numbers that scanners assign

_ABNORMAL_STRUCTURE_CODE = Code("49755003", "SCT", "Morphologically Abnormal Structure")
_BRAIN_CODE = Code("12738006", "SCT", "Brain")
_AI_ALGORITHM_CODE = Code("123110", "DCM", "Artificial Intelligence")
# The first three codes are from CID 7169 (brain lesions), which has no resection cavity.
_SEGMENT_CODES = {
    Tissue.NON_ENHANCING.scheme_name: (
        "Non-enhancing core",
        Code("C81175", "NCIt", "Non-Enhancing Lesion"),
    ),
    Tissue.FLAIR.scheme_name: ("FLAIR abnormality", Code("79654002", "SCT", "Edema")),
    Tissue.ENHANCING.scheme_name: ("Enhancing tumour", Code("C113842", "NCIt", "Enhancing Lesion")),
    Tissue.CAVITY.scheme_name: ("Resection cavity", Code("cavity", "99TWIN", "Resection cavity")),
    UNDIVIDED_CORE: ("Tumour core, undivided", Code("108369006", "SCT", "Neoplasm")),
}

_LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])
# The tolerance on a frame's offset from a uniformly spaced stack, in slices.
_MAX_FRAME_OFFSET_SLICES = 0.25

# highdicom requires these attributes, which may be empty but which anonymizers delete.
_REQUIRED_EMPTY_KEYWORDS = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime"),
)
_SHARED_FUNCTIONAL_GROUPS = ("PlaneOrientationSequence", "PixelMeasuresSequence")


def write_dicom_seg(
    path: Path,
    frames: SourceFrames,
    labels: np.ndarray,
    native_labels: NativeLabels,
    colours: Mapping[Tissue, str],
    *,
    simulated: bool,
) -> None:
    """Write a binary DICOM Segmentation with one segment per known class, even an empty one.

    Args:
        path: The output file.
        frames: The source series.
        labels: `Tissue` values with shape `frames.grid.shape`.
        native_labels: Supplies the known classes and the observer's name.
        colours: The display colour of each class, as "#RRGGBB".
        simulated: Whether the series description marks the data as simulated.
    """
    segment_number_by_label = np.zeros(len(Tissue) + 1, np.uint8)
    segments = []
    for segment_number, tissue in enumerate(native_labels.tissue_names, start=1):
        segment_number_by_label[tissue] = segment_number
        segments.append(
            _describe_segment(
                segment_number,
                native_labels.tissue_names[tissue],
                native_labels.observer,
                colours[tissue],
            )
        )
    pixels = frames.to_frame_order(segment_number_by_label[labels])
    origin = "automatic" if native_labels.observer else "supplied"
    description = f"Glioma, {'simulated, ' if simulated else ''}{origin} labels (research only)"
    segmentation = highdicom.seg.Segmentation(
        source_images=frames.images,
        pixel_array=pixels,
        segmentation_type="BINARY",  # the most widely supported type
        segment_descriptions=segments,
        series_instance_uid=highdicom.UID(),
        series_number=_SERIES_NUMBER,
        series_description=description,
        sop_instance_uid=highdicom.UID(),
        instance_number=1,
        content_label="GLIOMA",
        content_description=description,
        manufacturer=_PRODUCT_NAME,
        manufacturer_model_name=_PRODUCT_NAME,
        software_versions=version(_PRODUCT_NAME),
        device_serial_number="0",
        omit_empty_frames=bool(pixels.any()),  # a segmentation requires at least one frame
    )
    path.parent.mkdir(exist_ok=True)
    segmentation.save_as(path, enforce_file_format=True)


def _describe_segment(
    segment_number: int, tissue_name: str, observer: str | None, colour: str
) -> Dataset:
    label, code = _SEGMENT_CODES[tissue_name]
    algorithm = None
    if observer:
        algorithm = highdicom.AlgorithmIdentificationSequence(
            observer, _AI_ALGORITHM_CODE, version(_PRODUCT_NAME), source=_PRODUCT_NAME
        )
    return highdicom.seg.SegmentDescription(
        segment_number=segment_number,
        segment_label=label,
        segmented_property_category=_ABNORMAL_STRUCTURE_CODE,
        segmented_property_type=code,
        algorithm_type="AUTOMATIC" if observer else "MANUAL",
        algorithm_identification=algorithm,
        anatomic_regions=[_BRAIN_CODE],
        display_color=highdicom.color.CIELabColor.from_string(colour),
    )


@dataclass(frozen=True, eq=False)
class SourceFrames:
    """The frames of a DICOM series as a uniformly spaced stack.

    Attributes:
        images: The headers, in file order.
        grid: The stack's grid, with axes (column, row, slice).
        slice_indices: The slice index in `grid` of each frame, in file order.
    """

    images: Sequence[Dataset]
    grid: Grid
    slice_indices: np.ndarray

    @classmethod
    def from_headers(cls, images: Sequence[Dataset]) -> SourceFrames | None:
        """Build the stack from single-frame headers or one enhanced header, normalized in place.

        Returns:
            None if there are fewer than two frames, or if their spacing is not uniform.
        """
        frame_affines = np.array(
            [frame_affine for image in images for frame_affine in _get_frame_affines(image)]
        )
        if len(frame_affines) < 2:
            return None
        affine, origins_mm = frame_affines[0].copy(), frame_affines[:, :3, 3]
        order = np.argsort(origins_mm @ affine[:3, 2])
        first_origin_mm, last_origin_mm, slice_indices = (
            origins_mm[order[0]],
            origins_mm[order[-1]],
            np.argsort(order),
        )
        slice_step_mm = (last_origin_mm - first_origin_mm) / (len(frame_affines) - 1)
        offsets_mm = np.linalg.norm(
            first_origin_mm + np.outer(slice_indices, slice_step_mm) - origins_mm, axis=1
        )
        if offsets_mm.max() >= _MAX_FRAME_OFFSET_SLICES * np.linalg.norm(slice_step_mm):
            return None
        affine[:3, 2], affine[:3, 3] = slice_step_mm, first_origin_mm
        shape = (images[0].Columns, images[0].Rows, len(frame_affines))
        _normalize_headers(images, float(np.linalg.norm(slice_step_mm)))
        return cls(images, Grid(shape, _LPS_TO_RAS @ affine), slice_indices)

    def to_frame_order(self, voxels: np.ndarray) -> np.ndarray:
        """Reorder `voxels`, an array on `grid`, to (frame, row, column) in file order."""
        return voxels.T[self.slice_indices]


def _get_frame_affines(image: Dataset) -> list[np.ndarray]:
    frame_count = len(image.get("PerFrameFunctionalGroupsSequence", ()))
    frame_numbers = range(1, frame_count + 1) if frame_count else [None]
    return [
        PixelToReferenceTransformer.for_image(image, frame_number).affine
        for frame_number in frame_numbers
    ]


def _normalize_headers(images: Sequence[Dataset], spacing_mm: float) -> None:
    """Modify `images` in place to the form that highdicom requires and scanners often omit."""
    first_image = images[0]
    for keyword in _REQUIRED_EMPTY_KEYWORDS:
        first_image.setdefault(keyword, None)
    if "PerFrameFunctionalGroupsSequence" in first_image:
        shared_groups = first_image.SharedFunctionalGroupsSequence[0]
        for keyword in _SHARED_FUNCTIONAL_GROUPS:
            if keyword not in shared_groups:
                shared_groups.add(first_image.PerFrameFunctionalGroupsSequence[0][keyword])
        pixel_measures = shared_groups.PixelMeasuresSequence[0]
    else:
        pixel_measures = first_image
        for image in images:  # orientations may differ by rounding
            image.ImageOrientationPatient = first_image.ImageOrientationPatient
    # Empty frames are omitted, so readers need this spacing to rebuild the stack.
    pixel_measures.SpacingBetweenSlices = round(spacing_mm, 6)
    pixel_measures.SliceThickness = (
        pixel_measures.get("SliceThickness") or pixel_measures.SpacingBetweenSlices
    )
