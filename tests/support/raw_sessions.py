"""Simulate raw hospital exports from preprocessed images: skulls, thick slices and DICOM."""

import nibabel
import numpy as np
import pydicom
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid
from scipy import ndimage
from scipy.spatial.transform import Rotation

IDENTIFIERS = {
    "PatientName": "Zyxwv^Qponm",
    "PatientID": "MRN77123988",
    "PatientBirthDate": "19570423",
    "AccessionNumber": "ACC5566778",
    "InstitutionName": "Saint Kjhgf Infirmary",
    "ReferringPhysicianName": "Wvuts^Doctor",
}
IDENTIFIER_FRAGMENTS = ("zyxwv", "qponm", "77123988", "19570423", "5566778", "kjhgf", "wvuts")

T1_TAGS = {"ScanningSequence": "SE", "RepetitionTime": 550, "EchoTime": 9, "FlipAngle": 90}
T2_TAGS = T1_TAGS | {"RepetitionTime": 4500, "EchoTime": 100}
TAGS_BY_SEQUENCE = {
    "t1n": T1_TAGS | {"SeriesNumber": 3, "SeriesDescription": "Ax T1 SE"},
    "t2w": T2_TAGS | {"SeriesNumber": 4, "SeriesDescription": "t2_tse_tra"},
    "flair": T2_TAGS
    | {"SeriesNumber": 5, "SeriesDescription": "t2_tirm_tra_dark-fluid", "InversionTime": 2500},
    "t1c": T1_TAGS
    | {"SeriesNumber": 9, "SeriesDescription": "Ax T1 SE Zyxwv", "ContrastBolusAgent": "Dotarem"},
}
# The layers are CSF, bone, marrow, bone, muscle and fat. Depths are their outer boundaries in mm
# from the brain, and intensities are relative to the brain's median.
SKULL_LAYER_DEPTHS_MM = (2, 4, 6, 8, 10, 14)
SKULL_LAYER_INTENSITIES = {
    "t1c": (0.6, 0.15, 1.0, 0.15, 0.9, 2.0),
    "t1n": (0.35, 0.15, 1.0, 0.15, 0.7, 2.0),
    "flair": (0.3, 0.1, 0.7, 0.1, 0.5, 1.6),
    "t2w": (2.0, 0.15, 0.8, 0.15, 0.4, 1.8),
}


def load_images(paths):
    return {name: nibabel.load(path) for name, path in paths.items()}


def save_images(output_directory, images):
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, image in images.items():
        nibabel.save(image, output_directory / f"{name}.nii")
    return output_directory


def compute_whole_tumour_dice(twin, reference_mask_path):
    """Return the Dice score of the first visit, which keeps its scan's world coordinates."""
    predicted = twin.observation(twin.summary().visits[0].id).segmentation
    reference = nibabel.load(reference_mask_path)
    to_reference = np.linalg.solve(reference.affine, predicted.grid.affine)
    reference = ndimage.affine_transform(
        np.asarray(reference.dataobj), to_reference, 0, predicted.grid.shape, order=0
    )
    predicted, reference = np.isin(predicted.labels, (1, 2, 3)), reference > 0
    return 2 * np.sum(predicted & reference) / (predicted.sum() + reference.sum())


def sample_rigid_transform(rng, degrees, shift_mm, centre):
    """Return a 4 x 4 transform of exactly `degrees` and `shift_mm`, in random directions."""
    axis, direction = (vector / np.linalg.norm(vector) for vector in rng.normal(size=(2, 3)))
    rotation = Rotation.from_rotvec(degrees * axis, degrees=True).as_matrix()
    return nibabel.affines.from_matvec(rotation, centre - rotation @ centre + shift_mm * direction)


def compute_centroid(image):
    foreground = np.argwhere(np.asarray(image.dataobj)[::4, ::4, ::4]) * 4
    return nibabel.affines.apply_affine(image.affine, foreground.mean(axis=0))


def simulate_scan(image, transform, spacing_mm=(1, 1, 1), extent_mm=(210, 240, 190)):
    """Resample `image` after the head motion `transform` to an axial grid, averaging slices."""
    spacing = np.array(spacing_mm, float)
    shape = np.rint(np.array(extent_mm) / spacing).astype(int)
    centre = nibabel.affines.apply_affine(transform, compute_centroid(image))
    affine = nibabel.affines.from_matvec(np.diag(spacing), centre - (shape - 1) / 2 * spacing)
    data = ndimage.uniform_filter1d(image.get_fdata(dtype=np.float32), round(spacing[2]), axis=2)
    data = ndimage.affine_transform(
        data, np.linalg.solve(transform @ image.affine, affine), output_shape=tuple(shape), order=1
    )
    return nibabel.Nifti1Image(data, affine)


def simulate_resection(image, rng, radius_mm=40, sag_mm=8):
    """Add a superficial cavity, and deform the surrounding brain towards it by `sag_mm`."""
    data = image.get_fdata(dtype=np.float32)
    foreground = np.argwhere(data[::4, ::4, ::4]) * 4
    direction = np.array([rng.choice([-1, 1]), rng.uniform(-1, 1), rng.uniform(0, 1)])
    direction /= np.linalg.norm(direction)
    centre = foreground[np.argmax(foreground @ direction)] - radius_mm / 2 * direction
    points = np.indices(data.shape, np.float32)
    offsets = points - centre.astype(np.float32)[:, None, None, None]
    distance = np.sqrt(np.square(offsets).sum(axis=0)) + 1e-3
    points += offsets / distance * sag_mm * np.exp(-np.square((distance - radius_mm) / 35))
    deformed = ndimage.map_coordinates(data, points, order=1)
    fluid = np.percentile(data[data > 0][::50], 3) * rng.uniform(0.9, 1.1, data.shape)
    deformed = np.where((distance < radius_mm) | (deformed == 0), fluid, deformed)
    return nibabel.Nifti1Image((deformed * (data != 0)).astype(np.float32), image.affine)


def add_skulls(images):
    """Add a simulated skull and scalp to each of a visit's skull-stripped `images`."""
    first = next(iter(images.values()))
    brain = ndimage.binary_fill_holes(np.pad(np.asarray(first.dataobj) != 0, 20))
    affine = first.affine @ nibabel.affines.from_matvec(np.eye(3), [-20] * 3)
    vault = ndimage.gaussian_filter(brain[::2, ::2, ::2].astype(np.float32), 2) > 0.45
    distance_mm = 2 * ndimage.distance_transform_edt(~(vault | brain[::2, ::2, ::2]))
    distance_mm = ndimage.affine_transform(
        distance_mm, [0.5] * 3, 0, brain.shape, "f4", 1, "nearest"
    )
    layer = np.digitize(distance_mm, np.array(SKULL_LAYER_DEPTHS_MM) + 0.5)
    heads = {}
    for name, image in images.items():
        data = np.pad(image.get_fdata(dtype=np.float32), 20)
        skull = np.array([*SKULL_LAYER_INTENSITIES[name], 0], np.float32)[layer] * np.median(
            data[brain]
        )
        heads[name] = nibabel.Nifti1Image(np.where(brain, data, skull), affine)
    return heads


def add_bias_and_noise(image, rng, strength=0.25):
    """Add Rician noise, and a gain that varies by about twice `strength` across the brain."""
    data = image.get_fdata(dtype=np.float32)
    median_intensity = np.median(data[data > data.mean()])
    axes = np.meshgrid(
        *(np.linspace(-1.3, 1.3, length) for length in data.shape), indexing="ij", sparse=True
    )
    slope = rng.normal(size=3)
    slope /= np.linalg.norm(slope)
    field = sum(gradient * axis + 0.3 * axis**2 for gradient, axis in zip(slope, axes, strict=True))
    noise = rng.normal(0, 0.015 * median_intensity, data.shape)
    noisy = np.hypot(data * np.exp(strength * field) + noise, np.roll(noise, 1))
    return nibabel.Nifti1Image(
        np.rint(500 * noisy / median_intensity).astype(np.int16), image.affine
    )


def write_dicom_series(
    output_directory, image, *, date="20240301", name="{series}_{instance}", **tags
):
    """Write one extensionless file per slice, in shuffled order. Tags set to None are omitted."""
    output_directory.mkdir(parents=True, exist_ok=True)
    data = np.rint(np.asarray(image.dataobj)).astype(np.int16)
    lps = np.diag([-1, -1, 1, 1]) @ image.affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    series = tags.get("SeriesNumber", 1)
    shared = {
        **IDENTIFIERS,
        "SOPClassUID": MRImageStorage,
        "Modality": "MR",
        "Manufacturer": "Simulated",
        "ImageType": ["ORIGINAL", "PRIMARY", "M"],
        "StudyDate": date,
        "SeriesTime": f"10{series % 60:02d}00",
        "StudyInstanceUID": generate_uid(entropy_srcs=[str(date)]),
        "FrameOfReferenceUID": generate_uid(entropy_srcs=[str(date), "frame"]),
        "SeriesInstanceUID": generate_uid(),
        "ImageOrientationPatient": np.round(lps[:3, :2] / spacing[:2], 7).T.ravel().tolist(),
        "PixelSpacing": np.round(spacing[1::-1], 6).tolist(),
        "SliceThickness": round(spacing[2], 6),
    } | tags
    dataset = pydicom.Dataset()
    dataset.update({tag: value for tag, value in shared.items() if value is not None})
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    paths = []
    for slice_index, instance in enumerate(
        np.random.default_rng(series).permutation(data.shape[2]) + 1
    ):
        dataset.InstanceNumber = int(instance)
        dataset.ImagePositionPatient = np.round(lps[:3, 3] + slice_index * lps[:3, 2], 5).tolist()
        dataset.set_pixel_data(np.ascontiguousarray(data[:, :, slice_index].T), "MONOCHROME2", 16)
        paths.append(output_directory / name.format(series=series, instance=instance))
        dataset.save_as(paths[-1], enforce_file_format=True)
    return paths


def write_dicom_study(output_directory, images, *, decoys=True, changes=None, **tags):
    """Write one subdirectory per series. `changes` maps a sequence to its tag overrides."""

    def write_series(image, **series_tags):
        series_directory = output_directory / "DICOM" / f"SE{series_tags['SeriesNumber']:04d}"
        return write_dicom_series(
            series_directory, image, name="Zyxwv_{instance}", **(tags | series_tags)
        )

    paths = {
        name: write_series(image, **(TAGS_BY_SEQUENCE[name] | (changes or {}).get(name, {})))
        for name, image in images.items()
    }
    if decoys:
        downsampled = next(iter(images.values())).slicer[::2, ::2]
        t1c_tags, derived = TAGS_BY_SEQUENCE["t1c"], ["DERIVED", "SECONDARY"]
        write_series(
            downsampled.slicer[:, :, :3], **T1_TAGS, SeriesNumber=1, SeriesDescription="localizer"
        )
        diffusion = T2_TAGS | {"ScanningSequence": "EP", "SeriesDescription": "Qponm 77123988"}
        write_series(downsampled, **diffusion, SeriesNumber=6)
        write_series(downsampled, **T1_TAGS, SeriesNumber=7, SeriesDescription="t2_swi_tra")
        for number, description in ((10, "Ax T1 post SUB"), (11, "T1 +C MPR cor")):
            write_series(
                downsampled,
                **t1c_tags
                | {"SeriesNumber": number, "SeriesDescription": description, "ImageType": derived},
            )
    return paths


def simulate_raw_session(images, seed=0):
    """Add skulls, bias and noise. T1c stays fixed at 1 mm; the others move, with 5 mm slices."""
    rng = np.random.default_rng(seed)
    centre = compute_centroid(images["t1c"])
    raw = {}
    for name, head in add_skulls(images).items():
        transform, thickness = (
            (np.eye(4), 1) if name == "t1c" else (sample_rigid_transform(rng, 4, 4, centre), 5)
        )
        raw[name] = add_bias_and_noise(simulate_scan(head, transform, (1, 1, thickness)), rng)
    return raw
