"""Restore the serialization of a root `zarr.json` that `zarr.consolidate_metadata` rewrote.

zarr keeps the values, but reorders the keys and the nodes, adds an empty `consolidated_metadata` to
each group, and lists any group that a killed writer left. The checksum covers the original form.
"""

import json
from collections.abc import Iterator, Sequence
from itertools import islice, permutations
from typing import Any

NODE_PATHS_KEY = "twin_nodes"

_GROUP_KEYS = ("zarr_format", "node_type", "attributes")
# The order of the built-in arrays in a root that has no `NODE_PATHS_KEY` attribute.
_BUILT_IN_ARRAY_ORDER = (
    *("t1c", "t1n", "flair", "t2w", "mask", "labels", "proxy", "probability", "expected"),
    *("parameter_front_speed_mm_per_day", "parameter_infiltration_mm"),
    *("parameter_radiation_kill_per_day", "parameter_drug_kill_per_day"),
    *("memory_plain_slots", "memory_plain_features", "memory_gate", "memory_mirrored_slots"),
    *("memory_mirrored_features", "memory_labels", "memory_corner"),
)
# All orders of six observer keys and plug-in array names.
_MAX_ORDER_COUNT = 720


def iterate_original_roots(
    document: dict[str, Any], group_kinds: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """Yield each root that zarr could have rewritten as `document`. No value is changed.

    Raises:
        LookupError, TypeError, AttributeError: If `document` lacks the structure of a root.
    """
    consolidated = document["consolidated_metadata"]
    nodes = {
        path: _select_group_keys(node) if node["node_type"] == "group" else node
        for path, node in consolidated["metadata"].items()
    }
    attributes = document["attributes"]
    node_orders = (
        [attributes[NODE_PATHS_KEY]]
        if NODE_PATHS_KEY in attributes
        else _iterate_node_orders(list(nodes), json.dumps(attributes["index"]), group_kinds)
    )
    for paths in node_orders:
        yield _select_group_keys(document) | {
            "consolidated_metadata": {
                "kind": consolidated["kind"],
                "must_understand": consolidated["must_understand"],
                "metadata": {path: nodes[path] for path in paths},
            }
        }


def _select_group_keys(node: dict[str, Any]) -> dict[str, Any]:
    return {key: node[key] for key in _GROUP_KEYS}


def _iterate_node_orders(
    paths: Sequence[str], index_json: str, group_kinds: Sequence[str]
) -> Iterator[list[str]]:
    """Yield the possible orders of those `paths` whose group the index names."""
    tokens_by_path = {
        path: _tokenize_array_name(parts[2]) if parts[2:] else ()
        for path in paths
        if len(parts := path.split("/")) > 1 and parts[1] in index_json
    }
    other_tokens = set().union(*tokens_by_path.values()).difference(_BUILT_IN_ARRAY_ORDER)
    for permutation in islice(permutations(sorted(other_tokens)), _MAX_ORDER_COUNT):
        order = (*_BUILT_IN_ARRAY_ORDER, *permutation)
        sort_keys = {
            path: (path.split("/")[:2], [*map(order.index, tokens)])
            for path, tokens in tokens_by_path.items()
        }
        yield [*group_kinds, *sorted(sort_keys, key=sort_keys.__getitem__)]


def _tokenize_array_name(name: str) -> tuple[str, ...]:
    """Split memory_KEY_NAME into KEY and memory_NAME. Any other name is one token."""
    match name.split("_", 2):
        case ["memory", observer_key, memory_name]:
            return observer_key, f"memory_{memory_name}"
    return (name,)
