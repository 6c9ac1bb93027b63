"""Each name must give the same role as a file name and as a series description without timing."""

import re

import pytest

from twin.core.errors import InputError
from twin.observers.dicom.classification import (
    AcquisitionParameters,
    classify_weighting,
    is_contrast_agent,
)
from twin.observers.session.discovery import find_session
from twin.observers.session.filenames import UNUSED_ROLE, classify_filename, parse_day_from_name

DESCRIPTIONS_BY_ROLE = {
    "t1n": "T1 3D ohne KM; T1 o. KM; T1 oKM; T1ohneKM; t1 vor KM; T1 ohne i.v. Kontrastmittel; "
    "T1 nativ; T1 sans gado; 3DT1 sans injection de gadolinium; T1 avant gado; T1 pré-gado; "
    "T1 sin contraste; T1 sin medio de contraste; T1 s/c; T1 sem contraste; T1 senza mdc; "
    "T1 senza Gd; T1 zonder contrast; T1 bez kontrastu; T1 utan kontrast; T1 kontrastsiz; "
    "T1 без контраста; T1平扫; T1 before contrast; T1 prior to contrast; T1 w/o; T1 w/o contrast; "
    "T1 without IV contrast; Ax T1 -C; Ax T1 C-; T1 (-Gd); T1 CE(-); T1 KM-; T1 pre; T1pre; "
    "T1 PREGAD; T1 non-contrast; T1 unenhanced; BRAIN W/WO CONTRAST T1 pre; "
    "T1 prä KM; T1 KM-frei; T1 geen contrast; T1 u Gd; T1 før kontrast; T1 före kontrast; "
    "T1 ilman varjoainetta; T1 kontrast öncesi; T1 kontraszt nélkül; T1 gadolinium-free; "
    "T1 without any contrast; T1 Gd neg; T1 未增强; T1 造影なし; T1 조영전; "
    "T1 FLAIR pre",
    "t1c": "T1 mit KM; T1 nach KM; T1 ohne FS mit KM; T1 avec gado; T1 après injection; "
    "T1 con contraste; T1 con mdc; T1 com contraste; T1 w/ contrast; T1 w/o FS +C; T1 - Gd; "
    "T1 Gd-DTPA; T1 C+; +C Ax T1; T1增强; T1 after contrast; AXT1POST; T1 POSTGAD; "
    "3D_AX_T1_postcontrast; BRAIN W/WO T1 post; t1_mprage_sag_p2_iso_KM; Ax FSPGR BRAVO +C; "
    "sT1W_3D_TFE Gd; FFE3D CE; t1_gre_fsp_3d_sag_ACS+C; Ax T1 FLAIR +C; T1 fat sat post; "
    "WATER: Ax T1 Flex +C; InPhase: Ax LAVA +C; t1_vibe_dixon_KM_W; T1 SE FA 90 Gd; "
    "T1 F/S GAD; T1 POST GAD- AX; T1 +C- AX; t1_tse_tra Deep Resolve KM; mp2rage_Gd_UNI_Images; "
    "T1 + K; T1 Gd2; T1 post2; T1 s kontrastem; T1 mit Kontrastmittelgabe; T1 조영후; "
    "T1 Gd pre-biopsy; T1 post DSC; T1 Gd no sub; T1 Gd non-dynamic; T1 FLAIR +C; "
    "T1 VIBE Gd free breathing; T1 VIBE F/S Gd",
    "flair": "t2_tirm_tra_dark-fluid; t2_spc_da-fl_sag; Sag CUBE FLAIR; 3D_Brain_VIEW_FLAIR; "
    "T2_mx3D_Flair_Sag_fs; AxT2FLAIR; FLAIR DeepResolve; FLAIR ohne KM; T2FLAIRFS; T2AXFLAIR; "
    "FLAIR sat fat; FLAIR Resolve Boost",
    "t2w": "t2_tse_tra Deep Resolve Boost; Ax T2 PROPELLER; eT2W_TSE; T2 FASE3D mVox; T2TSE; "
    "3D_AX_T2_SPACE; T2 fat suppressed; T2 phase corr",
    UNUSED_ROLE: "FAT: Ax T1 Flex +C; OutPhase: Ax T1 Flex; t1_vibe_dixon_tra_F; "
    "t1_vibe_dixon_opp; t1_quick3d_wfi_OP; mp2rage_INV1; mp2rage_INV2; mp2rage_T1_Images; "
    "t1_mprage_ph; T1 imaginary; resolve_4scan_trace; Ax T2* GRE; T2W_FFE; t2_fl2d_tra_hemo; "
    "Cor T2 STIR; Sag T2 C-spine; pd_tse_tra; T1 KM Subtraktion; AAHead_Scout; T1 MIP; "
    "t1_vibe_dixon_F_KM; t1_dixon_opp_post; T1 Dixon FF; T1 Dixon fatfraction; T1 Dixon out; "
    "T2 FLASH; T2 gradient echo; T1 Gd sustracción; T2 HWS",
}


def classify_description(description):
    acquisition = AcquisitionParameters(description, (), (), 0, 0, 0)
    weighting, _ = classify_weighting(acquisition)
    if weighting == "t1":
        return {True: "t1c", False: "t1n", None: "t1"}[acquisition.contrast_in_description]
    return weighting or UNUSED_ROLE


@pytest.mark.parametrize(
    ("description", "role"),
    [(text, role) for role, texts in DESCRIPTIONS_BY_ROLE.items() for text in texts.split("; ")],
)
def test_description_and_file_name_have_the_same_role(description, role):
    assert classify_description(description) == role
    assert classify_filename(re.sub(r"[ /:]", "_", description)) == role


@pytest.mark.parametrize(
    "description",
    [
        "T1 w/wo contrast",
        "T1 ohne und mit KM",
        "T1 +/-C",
        "T1-C",
        "T1 FOV 24 cm",
        "T1 post fossa",
        "T1 post resection",
        "T1 post-chemo",
        "T1 C-SENSE",
        "T1 ohne u. mit KM",
    ],
)
def test_description_without_contrast_status_is_undecided(description):
    assert classify_description(description) == "t1"


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("Cal_01_t1", "t1n"),
        ("LOC_07_seg", "mask"),
        ("case_F_t1c", "t1c"),
        ("sub-01_dir-AP_T2w", "t2w"),
        ("t1c_native", "t1c"),
        ("t1ce_pre", "t1c"),
        ("t1_gd_no_skull", "t1c"),
        ("t1_to_t1ce", "t1n"),
        ("t1ce-t1pre", None),
        ("VIBE_001_flair", "flair"),
        ("sub-01_UNIT1", "t1n"),
        ("sub-01_inv-2_MP2RAGE", UNUSED_ROLE),
        ("sub-01_part-phase_T1w", UNUSED_ROLE),
        ("pd+t2_tse_e1", UNUSED_ROLE),
        ("pd+t2_tse_e2", "t2w"),
        ("T1_w_wo_contrast", None),
        ("t2_tirm_tra", None),
        ("t1_post_biopsy", "t1n"),
        ("KM2_t1", "t1n"),
        ("IR_001_t2", "t2w"),
    ],
)
def test_file_name_entities_and_prefixes(name, role):
    assert classify_filename(name) == role


@pytest.mark.parametrize(
    ("name", "day"),
    [
        ("scan_day_2024-03-01", None),
        ("day_01-03-2024", None),
        ("day 01.03.24", None),
        ("day_01Mar2024", None),
        ("day_2024-03", None),
        ("day_2024-3-1", None),
        ("day_03-2024", None),
        ("day_2024年3月1日", None),
        ("week_09_2024", None),
        ("week_2024-W09", None),
        ("day_90_2024-03-01", 90),
        ("2024-03-01_week-2", 14),
        ("day-2024", 2024),
        ("day_30_marked", 30),
    ],
)
def test_calendar_date_is_not_a_day_count(name, day):
    assert parse_day_from_name(name) == day


@pytest.mark.parametrize("tag_value", ["NA", "unknown", "ANONYMIZED", "removed", "null", "aucun"])
def test_placeholder_is_not_a_contrast_agent(tag_value):
    assert not is_contrast_agent(tag_value)


def test_t1_flair_is_t1n_only_beside_another_flair(tmp_path):
    for stem in ("T1_FLAIR", "T1_FLAIR_+C"):
        (tmp_path / f"{stem}.nii").touch()
    with pytest.raises(InputError, match=r"what is in T1_FLAIR\.nii"):
        find_session(tmp_path)
    (tmp_path / "T2_FLAIR.nii").touch()
    stems = {role: path.stem for role, path in find_session(tmp_path).images.items()}
    assert stems == {"t1c": "T1_FLAIR_+C", "t1n": "T1_FLAIR", "flair": "T2_FLAIR"}
