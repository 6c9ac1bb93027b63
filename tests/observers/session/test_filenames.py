import pytest

from twin.observers.session.filenames import BRAIN_MASK_ROLE, UNUSED_ROLE, classify_filename

NAMES_BY_ROLE = {
    "t1c": "t1c T1C T1GD t1ce CT1 cT1 t1_post T1post T1+C T1wCE t1_km MPRAGE_post_gad "
    "sub-01_ses-pre_ce-gad_T1w ct1_skull_strip t1c_masked t1c_atlas postop_T1_Gd t1c_reg_t1 "
    "PatientID_0003_Timepoint_1_brain_t1c tumor_t1ce sub_01_t1c",
    "t1n": "t1 T1 t1n T1w t1_pre T1_no_contrast T1_pre_Gd t1_post_op post-op_t1 mprage "
    "sub-01_ses-post_T1w sub-01_ce-none_T1w t1_skull_strip",
    "flair": "flair FLAIR fla t2f T2_FLAIR T2FLAIR flair_to_t1c t2_tirm_dark-fluid Zoë_FLAIR",
    "t2w": "t2 T2w t2_tse sub-01_space-T1w_T2w",
    "mask": "mask seg labels tumorMask tumour_mask brain_tumor_mask seg_mask t1c_seg tumor "
    "enhancing_mask Segmentation UPENN-GBM-00001_11_segm sub-01_desc-tumor_dseg",
    BRAIN_MASK_ROLE: "brain_mask BrainMask brainmask t1_bet_mask sub-01_desc-brain_mask",
    UNUSED_ROLE: "dwi_mask wm_seg "
    "t1c_sub T1SUB sub_t1c t1c_minus_t1n T1_subtraction ADC t2star T2* sub-01_T2starw proxy atlas",
    None: "scan7 case_0000 t1_flair post_t1 t1c-t1n image patient12",
}


@pytest.mark.parametrize(
    ("name", "role"),
    [(name, role) for role, names in NAMES_BY_ROLE.items() for name in names.split()],
)
def test_classify_filename_returns_expected_role(name, role):
    assert classify_filename(name) == role


def test_classify_filename_ignores_directory_name_prefixes():
    assert classify_filename("seg_study_T2_flair", ["seg_study", "T2"]) == "flair"
    assert classify_filename("post_t1", ["post"]) == "t1n"
    assert classify_filename("t1_gd", ["t1"]) == "t1c"
