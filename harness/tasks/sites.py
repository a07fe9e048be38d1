"""`two-dot layers`: the sites at which a model's features can be read."""

from dataclasses import replace

from torch import nn

from harness.backbones.backbone import Backbone
from harness.backbones.features.spatial import find_grid_nodes, select_module_map
from harness.backbones.features.taps import find_blocks
from harness.backbones.features.trace import TensorNode, Trace
from harness.backbones.grid.layout import DEFAULT_INPUT_SIZE, InputSizeProbe
from harness.backbones.loading import ModelLike, load_parsed_backbone
from harness.backbones.options import TAPS, BackboneOptions, FeatureSite, ParsedOptions
from harness.backbones.probe import Probe
from harness.errors import BackboneError
from harness.reporting.table import Cell, Table
from harness.runtime.state_guard import StateGuard


def create_site_table(model: ModelLike, options: BackboneOptions) -> Table:
    """List the blocks, and every submodule of the whole checkpoint that is outside them and returns a feature map."""
    parsed_options = replace(ParsedOptions.from_dict(options), site=FeatureSite(), include_heads=True, check_grid=False)
    backbone = load_parsed_backbone(model, parsed_options)
    with backbone.use_inference_state():
        trace, *other_traces = _trace_full_model(backbone)
        nodes, *other_nodes = map(_find_module_maps, (trace, *other_traces))
        blocks = {*backbone.blocks, *find_blocks(backbone.network.full_model)}
        inner_modules = {module for block in blocks for module in list(block.modules())[1:]} - {*backbone.blocks}
        rows: list[list[Cell]] = []
        for (path, module), node in nodes.items():
            # A fixed number of queries may have a grid's shape at one input size, but not at two.
            if module not in inner_modules and all(
                (path, module) in other and other[path, module].shape != node.shape for other in other_nodes
            ):
                layer = backbone.blocks.index(module) if module in backbone.blocks else None
                shape = *node.require_layout().get_grid_shape(trace.input_size), node.channel_count
                taps = "tokens" if layer is None else ", ".join(_list_taps(backbone, layer))
                rows.append([None if layer is None else str(layer), path, " × ".join(map(str, shape)), taps])
    default_site = backbone.extractor
    notes = [
        "Pass an index as --layer, or a path as --submodule. Shapes are rows × columns × channels for a "
        "{} × {} input.".format(*trace.input_size),
        f"By default, and for the last index, the features are those of {default_site.module_path or 'the output'}"
        f"{', after the final norm' if default_site.has_final_norm else ''}.",
    ]
    return Table(f"{backbone.name}: readable sites", ["index", "path", "shape", "taps"], rows, notes)


def _trace_full_model(backbone: Backbone) -> list[Trace]:
    """Trace the model at up to two input sizes, with its heads unless they need more than an image."""
    network, device, geometry = backbone.network, backbone.device_config.device, backbone.geometry
    with StateGuard() as guard:
        guard.set_inference_state(network.full_model, device)
        full_network = replace(network, module=network.full_model, forward=network.full_forward)
        size_probe = InputSizeProbe(Probe(full_network, device).trace_network)
        try:
            _, trace = size_probe.try_sizes(DEFAULT_INPUT_SIZE, geometry.size)
        except BackboneError:
            size_probe = InputSizeProbe(Probe(network, device).trace_network)
            _, trace = size_probe.try_sizes(DEFAULT_INPUT_SIZE, geometry.size)
        height, width = trace.input_size
        other_trace = None if geometry.is_fixed_size else size_probe((height, 2 * width))
    return [trace, other_trace] if other_trace else [trace]


def _find_module_maps(trace: Trace) -> dict[tuple[str, nn.Module], TensorNode]:
    """Return the feature map that the last call of each module computes, by the module's path."""
    grid_nodes = find_grid_nodes(trace)
    return {
        (call.name, call.module): select_module_map(maps)
        for call in trace.calls
        if call.node_range and (maps := [node for node in call.outputs if node and node in grid_nodes])
    }


def _list_taps(backbone: Backbone, layer: int) -> tuple[str, ...]:
    try:
        backbone.resolve_sites([FeatureSite(layer, "key").normalize_layer(backbone.depth)])
    except BackboneError:
        return TAPS[:1]
    return TAPS
