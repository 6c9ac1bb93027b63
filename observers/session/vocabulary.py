"""The sequence vocabulary that file names and DICOM series descriptions share.

`normalize_name` takes raw text. Every other function takes its result, `name`.
"""

import re
import unicodedata

T1_WEIGHTING = "t1"  # Separating T1c from T1n requires the contrast status.


def compile_word_pattern(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{pattern})\b")


_AGENT_REGEX = (
    r"ce|(?<!\b\d\d )cm|km|mdc|gd|gad|gado|gadolin\w+|gado(?:ter|but|ben|pent|diam|pic)\w+"
    r"|[ck]ontrast(?:e|o|ed|u|[eo]m|l[i\u0131]|mittel(?:gabe)?)?|kontraszt\w*|varjoaine\w*"
    r"|enh|enhanced|enhancement|civ|inj|inje[ck]t\w+|контраст\w*"
    r"|dotarem|clariscan|gad[ao]vist|magnevist|multihance|prohance|omniscan|elucirem|vueway"
    r"|con(?! (?:fs|fat|sat|sup))"
)
_NEGATION_REGEX = (
    r"no|non|not|un|wo|w o|w out|without|pre|before|prior|minus|excl|ante"  # English
    r"|ohne|o|vor|prae?|kein|zonder|voor|geen"  # German, Dutch
    r"|utan|uden|uten|(?<!nativ )u(?= )|før|fore|foer|ilman|ei(?= )"  # Nordic
    r"|sans|ss|avant|sin|sem|antes|senza|prima|fara"  # Romance
    r"|(?<!\bf )s(?! kontrast)"  # "F/S" is fat saturation, and the Slavic "s" means "with".
    r"|bez|przed|pred|без|до"  # Slavic
)
_AFFIRMATION_REGEX = r"with|w|post|after|mit|m|nach|met|avec|apres|con|com|dopo"
_CONNECTIVE_REGEX = r"to|of|the|any|de|del|di|do|du|iv|i v|medio|meio|mezzo|produit"
_PLANE_REGEX = r"ax|axi|axial|tra|trans|sag|sagittal|cor|coronal"
_READOUT_REGEX = r"[23]d|[tf]?se|tfe|ffe|fs|mpr|mprage|space|cube|vista|flair"
# These techniques are T1-weighted whether or not the name says so.
_T1_TECHNIQUE_REGEX = (
    r"(?:me)?mp ?2?rage|unit1|vibe|tfl(?:3d)?"  # Siemens, BIDS
    r"|(?:ir)?f?spgr|bravo|lava"  # GE
    r"|tfe|e?thrive"  # Philips
    r"|f?fe ?3d|quick ?3d|fsp(?:3d)?"  # Canon, United Imaging
)
_T1_REGEX = rf"t1(?:wi?|weighted)?|{_T1_TECHNIQUE_REGEX}"

# "T1-Gd" and "T1 - Gd" use the hyphen as a separator; "T1 -Gd", "Gd-" and "CE(-)" as a sign.
_MINUS_AGENT_PATTERN = re.compile(
    rf"(?<![a-z])(?:c|{_AGENT_REGEX})(?: ?\(-\)|-(?![^\W_])| -$)"
    rf"|(?<=[\s_(])-(?:[ _]?c|{_AGENT_REGEX})(?![^\W_])",
    re.IGNORECASE,
)
_PLUS_AGENT_PATTERN = re.compile(
    r"\+[ _]?[ck](?![a-z])|(?<![a-z])c ?\+|(?<=t1)\+(?![ _]?[^\W_])", re.IGNORECASE
)
_CJK_WORDS = {
    "平扫|平掃|単純|[非未无無](?:造影|增强|增強)|(?:造影|增强|增強)(?:前|なし|無し?)"
    "|조영 ?전|비조영": " precontrast ",
    "增强|增強|造影後?|조영 ?(?:후|증강)": " postcontrast ",
}
_JOINED_PREFIX_PATTERN = re.compile(rf"\b([se]|(?:[23]d|{_PLANE_REGEX})+)(?=t[12]|flair|mprage)")
_JOINED_SUFFIX_PATTERN = re.compile(
    rf"\b(t[12](?:wi?)?|flair)((?:{_PLANE_REGEX}|{_READOUT_REGEX})*)"
    rf"((?:{_NEGATION_REGEX}|{_AFFIRMATION_REGEX})?(?:{_AGENT_REGEX})"
    r"|ohne|sans|senza|sin|mit|avec|nativ|pre|post|wo)?\b"
)

PLANE_PATTERN = compile_word_pattern(_PLANE_REGEX)
T1_PATTERN = compile_word_pattern(rf"(?:{_T1_REGEX})(?:c|n|nc|native)?|(?:c|ce|gd)t1w?")
T1C_PATTERN = compile_word_pattern(
    rf"(?:{_T1_REGEX})(?:c|(?:post)?(?:{_AGENT_REGEX})|post)|(?:c|ce|gd)t1w?"
)
T1N_PATTERN = compile_word_pattern(rf"(?:{_T1_REGEX})(?:n|nc|pre|precontrast|native)")
_T2_PATTERN = compile_word_pattern(r"t2(?:wi?|weighted)?")
_FLAIR_PATTERN = compile_word_pattern(
    rf"(?:{_PLANE_REGEX}|{_READOUT_REGEX})*flair(?:{_PLANE_REGEX}|{_READOUT_REGEX})*"
    r"|fla|flr|t2f|dark ?fluid|da fl|fluid attenuated"
)
_INVERSION_PATTERN = compile_word_pattern(r"tirm|t2w? t?ir")
T1_FLAIR_PATTERN = compile_word_pattern(r"t1w? flair")
PROTON_DENSITY_PATTERN = compile_word_pattern(r"pdw?|dp(?= t2)|pdt2|proton density")

_WITHOUT_AGENT_PATTERN = compile_word_pattern(
    rf"(?:{_NEGATION_REGEX})(?: (?:{_CONNECTIVE_REGEX}))* (?:c|iv|{_AGENT_REGEX})"
    rf"|(?!once|since)(?:{_NEGATION_REGEX})(?:{_AGENT_REGEX})|(?:no|non|pre|wo)c|n?nce?"
    r"|(?:ce|contrast|gd|gad) (?:no|none|false|off|free)(?=$|.* t1w?\b)|ce pre(?=.* t1w\b)"
    rf"|(?:{_AGENT_REGEX}) (?:free(?! breath)|frei|neg|negative|oncesi|nelkul)"
    r"|kontrasts[i\u0131]z|ilacs[i\u0131]z"
)
_WITH_AGENT_PATTERN = compile_word_pattern(rf"(?:{_AFFIRMATION_REGEX}|p|n)?(?:{_AGENT_REGEX})")
# A protocol's name, such as "Brain w/wo contrast", says nothing about one of its series.
BOTH_STATUSES_PATTERN = compile_word_pattern(
    r"(?:(?:with|w|mit|avec|con|com) (?:(?:and|und|u|et|y|e) )?"
    r"(?:without|wo|w o|ohne|sans|sin|senza|sem)"
    r"|(?:without|wo|w o|pre|ohne|sans|sin|senza|sem) (?:(?:and|und|u|et|y|e) )?"
    rf"(?:with|w|post|mit|avec|con(?= (?:{_AGENT_REGEX}))|com)|wwo)(?: (?:c|{_AGENT_REGEX}))?"
)
# In a file name, these may also name a patient or a visit.
POST_CONTRAST_HINT_PATTERN = compile_word_pattern(r"post(?! fossa)|postc|pg|c(?! sense)")
_PRE_CONTRAST_HINT_PATTERN = compile_word_pattern(
    r"pre(?! ?(?:scan|sat))|nativ[eo]?|natif|plain|basale?|blanco|simple"
    r"|(?:wo|w o|without|ohne|sans|senza)(?! (?:fs|fat|sat|mt))"
)
_TREATMENT_STAGE_PATTERN = compile_word_pattern(
    r"(?:pre|post|prae?) ?(?:op|operati\w+|surg\w*|resection|biopsy|rtx?|xrt|crt|srs|gamma knife"
    r"|radiation|radio(?:therapy|surgery)|chemo\w*|therapy|treatment|tx|proc|process\w+)"
)
# After a T1 keyword: the number of a repeat ("Gd2"), and the perfusion series that preceded it.
_CONTRAST_SUFFIX_PATTERN = re.compile(
    r"(\bt1.*\b(?:gd|gad|km|post))(?:([1-9])|(?<=post) (?:perfusion|perf|dsc))\b"
)

# An abbreviation before a sequence or mask keyword may be a site's or a patient's ID.
_UNLESS_PREFIX_REGEX = r"(?!.*\b(?:c?t[12]|fla|seg|mask|tumo|label))"
_PATTERN_BY_EXCLUSION_REASON = {
    reason: compile_word_pattern(pattern)
    for reason, pattern in {
        "localiser": r"\w*(?:locali[sz]er|scout)\w*|survey|locator|3 ?pl(?:ane)?|smart ?brain"
        rf"|reperage|loc{_UNLESS_PREFIX_REGEX}",
        "calibration": rf"calibration|ref ?scan|cal{_UNLESS_PREFIX_REGEX}",
        "subtraction": r"(?:t1\w*)?(?:subtra[ck]t\w*|(?<!no )sub(?! ?\d| mm\b))"
        r"|soustraction|sottrazione|sustraccion|subtracao",
        "projection": r"mip|minip|m ip|projection|screen ?save",
        "diffusion": r"diffusion|diff|[de]?dwi|dti|[de]?adc|tracew?|b ?1000"
        r"|(?<!deep )resolve(?! (?:boost|gain|sharp))",
        "perfusion": r"perfusion|perf|pwi|dsc|dce|p?c?asl|r?cb[vf]|(?<!non )dyn(?:amic)?",
        "susceptibility": r"swi|swan|swip|fsbb|ven ?bold|t2w? ?star\w*|hemo|heme|haem"
        r"|t2w? (?:gre|ffe|fe|fl2d|me2d|medic|merge|mpgr|flash|grad|gradient|epi)"
        r"|(?:gre|ffe|mpgr) t2w?",
        "angiography": r"tof(?:[23]d)?|mra|mrv|angio\w*",
        "field map": r"field ?map\w*|fmap|b[01] ?map\w*",
        "parameter map": r"[tr][12] ?map\w*|mp2rage.* t1 images",
        "functional": r"bold|fmri",
        "steady state": r"fiesta|ciss|b ?(?:ffe|tfe|ssfp)|trufi|true ?(?:fisp|ssfp)",
        "double inversion": rf"dir(?! (?:ap|pa|lr|rl)){_UNLESS_PREFIX_REGEX}",
        "fat-nulled inversion": r"stir",
        "not of the brain": r"^(?!.*(?:brain|head)).*\b"
        r"(?:[ctl]?spine|cervical|lumbar|[hbl]ws|rachis|neck|orbits?)",
    }.items()
}

# One acquisition can yield several images. Letters such as "F" name one only after a Dixon keyword.
_DIXON_PATTERN = compile_word_pattern(r"m?dixon|flex|ideal|wfi|wfs|vibe|lava")
_DIXON_SUFFIX_PATTERN = compile_word_pattern(
    r"((?:w|in|ip|op|out)(?=(?: \d+| nd)*$)|f(?! s\b)|ff|opp(?! phase)|oop)"
)
_COMPONENT_BY_DIXON_SUFFIX = {
    "w": "water",
    "f": "fat",
    "ff": "fat",
    "in": "in-phase",
    "ip": "in-phase",
    **dict.fromkeys(("op", "opp", "oop", "out"), "opposed-phase"),
}
_PATTERN_BY_COMPONENT = {
    component: compile_word_pattern(pattern)
    for component, pattern in {
        "fat": r"(?<!water )(?<!no )(?<!sat )fat(?! ?(?:sat|sup|water|free|sep|nul))"
        r"(?: only|fraction)?",
        "opposed-phase": r"(?:out|out of|opp|opposed) ?phase",
        "phase": r"(?<!\bin )(?:part )?phase(?! (?:corr|enc|fov|sens))|pha|ph(?=(?: \d+)*$)",
        "imaginary": r"imaginary|part imag",
        "single-inversion": r"inv ?[12]",
        "water": r"(?<!fat )water(?! (?:fat|exc))(?: only)?",
        "in-phase": r"in ?phase",
        "real": r"(?:part )?real",
        "uncorrected": r"nd(?=(?: \d+)*$)",
        "combined": r"uni ?den|rms",
    }.items()
}
UNUSABLE_COMPONENTS = frozenset({"fat", "opposed-phase", "phase", "imaginary", "single-inversion"})
# Among the images of one acquisition, the highest rank is used. An ordinary image has rank 0.
RANK_BY_COMPONENT = {"water": 1, "combined": 1, "in-phase": -1, "uncorrected": -1, "real": -2}
_ORDINARY_COMPONENT_PATTERN = compile_word_pattern(r"uni(?: images)?|(?:part )?mag|magnitude")


def split_words(text: str) -> str:
    """Return `text` as lower-case words with single spaces, without accents or punctuation."""
    text = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text))
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", text)  # tumorMask
    return " ".join(re.findall(r"[^\W_]+", text.lower()))


def normalize_name(text: str) -> str:
    """Return the words of `text`, with signs spelled out and joined keywords separated.

    BIDS subject and session entities, and treatment stages such as "post-op", are removed.
    """
    text = re.sub(r"^sub-[^\W_]+_(?:ses-[^\W_]+_)?", "", text).replace("*", "star ")
    text = re.sub(r"\+[/_]?-|±", " wwo ", text)
    text = _PLUS_AGENT_PATTERN.sub(" postcontrast ", text)
    text = _MINUS_AGENT_PATTERN.sub(" precontrast ", text)
    for pattern, word in _CJK_WORDS.items():
        text = re.sub(pattern, word, text)
    name = _JOINED_PREFIX_PATTERN.sub(r"\1 ", split_words(text))
    name = " ".join(_JOINED_SUFFIX_PATTERN.sub(_separate_suffixes, name).split())
    # The hyphen in "post Gd- ax" was a separator, not a sign.
    name = re.sub(r"\b(?:post|with|mit|nach|avec) precontrast\b", "postcontrast", name)
    name = _CONTRAST_SUFFIX_PATTERN.sub(r"\1 \2", name)
    return " ".join(_TREATMENT_STAGE_PATTERN.sub("", name).split())


def _separate_suffixes(match: re.Match[str]) -> str:
    is_keyword = T1C_PATTERN.fullmatch(match[0]) or T1N_PATTERN.fullmatch(match[0])
    return match[0] if is_keyword else " ".join(filter(None, match.groups()))


def find_weightings(name: str) -> set[str]:
    """Return those of `T1_WEIGHTING`, "flair" and "t2w" that `name` mentions. T2 FLAIR is FLAIR."""
    weightings = set()
    if _FLAIR_PATTERN.search(name):
        weightings.add("flair")
    elif _T2_PATTERN.search(name):
        # "T2 TIRM" nulls fluid or fat, which only its inversion time shows.
        weightings |= {"t2w", "flair"} if _INVERSION_PATTERN.search(name) else {"t2w"}
    t1_keywords = [
        keyword
        for pattern in (T1_PATTERN, T1C_PATTERN, T1N_PATTERN)
        for keyword in pattern.findall(name)
    ]
    # A technique such as TFE implies T1 only if no other weighting is named.
    if any("t1" in keyword or not weightings for keyword in t1_keywords):
        weightings.add(T1_WEIGHTING)
    return weightings


def parse_weighting(name: str) -> str | None:
    """Return the one weighting of a series called `name`, or None. "T1 FLAIR" is a T1."""
    weightings = find_weightings(name)
    if weightings == {T1_WEIGHTING, "flair"} and not _T2_PATTERN.search(name):
        return T1_WEIGHTING
    return weightings.pop() if len(weightings) == 1 else None


def parse_stated_contrast(name: str) -> bool | None:
    """Return whether `name` affirms (True) or negates (False) a contrast agent, or None."""
    name = BOTH_STATUSES_PATTERN.sub("", name)
    if _WITHOUT_AGENT_PATTERN.search(name) or T1N_PATTERN.search(name):
        return False
    return True if _WITH_AGENT_PATTERN.search(name) or T1C_PATTERN.search(name) else None


def parse_contrast_status(name: str) -> bool | None:
    """Like `parse_stated_contrast`, but also accept a bare "pre", "post" or "native"."""
    stated = parse_stated_contrast(name)
    if stated is False:
        return False
    name = BOTH_STATUSES_PATTERN.sub("", name)
    is_post_contrast = bool(stated or POST_CONTRAST_HINT_PATTERN.search(name))
    is_pre_contrast = bool(_PRE_CONTRAST_HINT_PATTERN.search(name))
    return None if is_pre_contrast == is_post_contrast else is_post_contrast


def find_exclusion_reason(name: str) -> str:
    """Return why the acquisition `name` is not an anatomical brain image, or ""."""
    return next(
        (
            reason
            for reason, pattern in _PATTERN_BY_EXCLUSION_REASON.items()
            if pattern.search(name)
        ),
        "",
    )


def split_component(name: str) -> tuple[str, str]:
    """Return the name that all images of one acquisition share, and this image's component.

    The component is in `UNUSABLE_COMPONENTS` or `RANK_BY_COMPONENT`, or "" for an ordinary image.
    """
    components = []
    if (dixon := _DIXON_PATTERN.search(name)) and (
        suffix := _DIXON_SUFFIX_PATTERN.search(name, dixon.end())
    ):
        components.append(_COMPONENT_BY_DIXON_SUFFIX[suffix[1]])
        name = name[: suffix.start()] + name[suffix.end() :].lstrip()
    for component, pattern in _PATTERN_BY_COMPONENT.items():
        name, match_count = pattern.subn("", name)
        if match_count:
            components.append(component)
    components.sort(key=lambda component: component not in UNUSABLE_COMPONENTS)
    return " ".join(_ORDINARY_COMPONENT_PATTERN.sub("", name).split()), next(iter(components), "")
