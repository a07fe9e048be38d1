"""Find a trace's last spatial features: the last feature map on which the output depends, before any pooling head.

A grid node is a node with one feature vector per grid cell, as a 4-D map or as a sequence of patch tokens.
"""

import math
import re
from collections.abc import Iterable

from harness.backbones.grid.layout import Layout

from .trace import ModuleCall, TensorNode, Trace

SLICE_OPERATIONS = {"getitem", "narrow", "split", "chunk", "tensor_split", "index_select"}
# Reshapes, copies and casts, which compute no new values.
REARRANGE_OPERATIONS = {"view", "reshape", "flatten", "unflatten", "permute", "transpose", "movedim", "mT", "squeeze"}
REARRANGE_OPERATIONS |= {"unsqueeze", "contiguous", "clone", "detach", "to", "float"}
VIEW_OPERATIONS = SLICE_OPERATIONS | REARRANGE_OPERATIONS
ATTENTION_OPERATIONS = {"scaled_dot_product_attention", "multi_head_attention_forward"}
CLASSIFIER_NAME_PATTERN = re.compile(r"(classifier|logits)$")

NodeLayouts = dict[TensorNode, Layout]


def find_grid_nodes(trace: Trace) -> NodeLayouts:
    """Return the layout of each grid node.

    Three kinds of node are excluded, although their shape may fit a grid:

    - Pooled nodes. For example, 64 learned queries have the shape of an 8 × 8 grid. A node whose parents are all
      pooled is pooled too, unless it is the result of `conv2d`.
    - Nodes with one channel, such as a weight for each cell.
    - Rearrangements of a grid node that change its channel count, and so mix up the channel and spatial axes.
    """
    grid_nodes: NodeLayouts = {}
    pooled_nodes: set[TensorNode] = set()
    for node in trace.nodes:
        parent_layout = grid_nodes.get(node.parents[0]) if node.parents else None
        if _is_pooling(node, parent_layout, trace) or (
            node.operation != "conv2d" and node.parents and pooled_nodes.issuperset(node.parents)
        ):
            pooled_nodes.add(node)
        elif node.layout and node.channel_count > 1:
            is_rearranged = node.operation in REARRANGE_OPERATIONS and parent_layout
            if not (is_rearranged and node.parents[0].channel_count != node.channel_count):
                grid_nodes[node] = node.layout
    return grid_nodes


def find_output_maps(outputs: list[TensorNode | None], grid_nodes: NodeLayouts) -> list[TensorNode]:
    """Return the feature maps among `outputs`. Adaptive pooling to 3 × 3 or more cells keeps a map spatial."""
    return [
        node
        for node in outputs
        if node
        and node.layout
        and (node in grid_nodes or len(node.shape) == 4 or find_source_node(node).operation.startswith("adaptive"))
    ]


def select_module_map(maps: list[TensorNode]) -> TensorNode:
    """A block returns its tokens first, and a pyramid returns its last stage last."""
    return maps[0] if len({node.shape for node in maps}) == 1 else maps[-1]


def has_one_interpretation(outputs: list[TensorNode | None]) -> bool:
    """Return whether the outputs with 3 or more axes are the stages of a pyramid, or views of one tensor.

    An example of the second is a ViT's register tokens, and its patch tokens before and after the final norm.
    """
    nodes = [node for node in outputs if node and len(node.shape) > 2]
    strides = [node.layout.stride if node.layout and len(node.shape) == 4 else 0 for node in nodes]
    sources = {find_source_node(node, VIEW_OPERATIONS | {"layer_norm"}) for node in nodes}
    # Slices along the channel axis, such as a mean and a variance, are different features.
    has_all_channels = all(
        node.layout is None or node.channel_count in source.shape for node in nodes for source in sources
    )
    return len(nodes) == 1 or strides == sorted(set(strides) - {0}) or (len(sources) == 1 and has_all_channels)


def _is_pooling(node: TensorNode, parent_layout: Layout | None, trace: Trace) -> bool:
    # A slice of a token sequence pools if it has fewer tokens than the grid has cells, as the class tokens do.
    # The token axis is 1 in the "tokens" order and 0 in "tokens_first".
    if node.operation in SLICE_OPERATIONS and parent_layout and len(node.shape) == len(node.parents[0].shape) == 3:
        return node.shape[1 if parent_layout.axis_order == "tokens" else 0] < math.prod(
            parent_layout.get_grid_shape(trace.input_size)
        )
    # Attention pools if its query is learned, and so does not depend on the image.
    return node.operation.startswith("adaptive") or (
        node.operation in ATTENTION_OPERATIONS and not node.is_first_operand_traced
    )


def find_last_spatial_node(
    trace: Trace, grid_nodes: NodeLayouts, outputs: Iterable[TensorNode | None]
) -> TensorNode | None:
    """Return the backbone's last feature map, or None if `outputs` depend on none.

    The search starts at the last grid node among the ancestors of `outputs`. That node may belong to the head, which
    can project or weight the cells before it pools them. In that case the head's input is returned.
    """
    ancestors = {ancestor for node in outputs if node for ancestor in node.find_ancestors()}
    # Exclude the image itself and its preprocessed copies, which have stride 1 and at most 3 channels.
    feature_nodes = {node: layout for node, layout in grid_nodes.items() if layout.stride > 1 or node.channel_count > 3}
    if not (last_node := max(ancestors & feature_nodes.keys(), key=lambda node: node.index, default=None)):
        return None
    if head_call := _find_enclosing_head(last_node, trace, feature_nodes):
        last_node = next(node for node in head_call.inputs if node and node in feature_nodes)
    else:
        last_node = _skip_pooling_operations(last_node, feature_nodes)
    # A model may apply separate final norms to its patch tokens and its class token, and return only the class token.
    # The normalized patch tokens are then the features, although they are not an ancestor of the output.
    return next(
        (
            norm_output
            for call in trace.calls
            if "Norm" in type(call.module).__name__
            for norm_input, norm_output in zip(call.inputs[:1], call.outputs, strict=False)
            if norm_input and norm_output and norm_output in feature_nodes and norm_output not in ancestors
            if find_source_node(norm_input) is find_source_node(last_node)
        ),
        last_node,
    )


def find_source_node(node: TensorNode, skipped_operations: set[str] = VIEW_OPERATIONS) -> TensorNode:
    """Return the node that computed the values of `node`, before any slice or rearrangement."""
    while node.operation in skipped_operations:
        node = node.parents[0]
    return node


def _find_enclosing_head(last_node: TensorNode, trace: Trace, grid_nodes: NodeLayouts) -> ModuleCall | None:
    """Return the outermost call of a head module that computes `last_node`, or None.

    A head receives a grid node with the stride of `last_node` and returns no grid node. It either pools by attention,
    or is named like a classifier and computes class maps, as SqueezeNet's does. A module that adds two grid nodes has
    a residual connection, and so belongs to the backbone.
    """
    for call in reversed(trace.calls):
        input_node = next((node for node in call.inputs if node in grid_nodes), None)
        if (
            input_node is None
            or last_node.index not in call.node_range
            or any(node in grid_nodes for node in call.outputs)
        ):
            continue
        inner_nodes = trace.nodes[call.node_range.start : call.node_range.stop]
        has_residual = any(
            node.operation in ("add", "iadd") and sum(parent in grid_nodes for parent in node.parents) > 1
            for node in inner_nodes
        )
        # A 2-D softmax is over classes, not over tokens.
        has_attention = any(
            node.operation in ATTENTION_OPERATIONS or (node.operation == "softmax" and len(node.shape) > 2)
            for node in inner_nodes
        )
        if (
            grid_nodes[input_node].stride == grid_nodes[last_node].stride
            and not has_residual
            and (has_attention or CLASSIFIER_NAME_PATTERN.search(call.name))
        ):
            return call
    return None


def _skip_pooling_operations(last_node: TensorNode, grid_nodes: NodeLayouts) -> TensorNode:
    """Return the input of the operation that computed `last_node` if it only prepares pooling, or else `last_node`.

    Such an operation is the `clamp(...).pow(p)` of generalized mean (GeM) pooling, a linear projection of each cell, or
    a multiplication by one weight per cell.
    """
    node = find_source_node(last_node)
    grid_parents = [parent for parent in node.parents if parent in grid_nodes]
    if len(grid_parents) != 1:
        return last_node
    if node.operation == "pow":
        return grid_parents[0].parents[0] if grid_parents[0].operation.startswith("clamp") else grid_parents[0]
    is_projection = node.operation in ("linear", "matmul") and len(node.parents) == 1
    is_weighting = node.operation == "mul" and any(
        math.prod(parent.shape) * grid_parents[0].channel_count == math.prod(node.shape) for parent in node.parents
    )
    return grid_parents[0] if is_projection or is_weighting else last_node
