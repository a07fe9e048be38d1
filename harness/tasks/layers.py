"""`two-dot layers`: the AUC by layer and by attention head."""

from pathlib import Path
from typing import Unpack

from dataset_builder.common.progress import show_progress
from harness.backbones.backbone import Backbone
from harness.backbones.loading import ModelLike
from harness.backbones.options import BackboneOptions, FeatureSite
from harness.data.locate import DatasetLike
from harness.errors import BackboneError, HarnessError
from harness.reporting.layers import LayerCurves
from harness.results.directory import save_layer_curves
from harness.results.empty_result import create_empty_result
from harness.results.format2 import LAYERS_SUFFIX
from harness.results.records import LayerCurveRecord
from harness.runtime.storage import check_writable
from harness.scores import object_centricity
from harness.scores.score import ScoreSettings
from harness.sources.backbone import open_backbone_and_dataset
from harness.sources.reducers import AFFINITY_REDUCERS


def layer_curves(
    model: ModelLike | Backbone,
    *,
    dataset: DatasetLike = None,
    anchor: str = "center",
    out: str | Path | None = "results",
    **options: Unpack[BackboneOptions],
) -> LayerCurves:
    """Compute and save the AUC of every layer and of every head of the last layer, from one forward pass per image.

    By default, layers are scored on their tokens and heads on their keys. Any other `tap` applies to both.

    Args:
        model: As for `evaluate`.
        dataset: As for `evaluate`.
        anchor: "center" or "peripheral": the dot whose affinity map gives the AUC.
        out: The directory under which the curves get a subdirectory. None saves nothing.
        **options: The options of `load_backbone`, except `layer`.

    Returns:
        The estimates in `layers`, `heads` and `differences_from_last`. Printing the object shows them as tables.

    Raises:
        BackboneError: The model cannot be loaded, fails the self-check or has no list of blocks.
        DatasetError: The dataset cannot be built or opened.
        HarnessError: An argument is invalid, `layer` selects an inner layer, `out` is not writable, or the AUC is
            undefined for the dataset.
    """
    settings = ScoreSettings(anchor)
    source, opened_dataset = open_backbone_and_dataset(model, options, dataset)
    depth, tap, processes = source.description.depth, source.site.tap, source.processes
    if source.site.layer is not None:
        raise HarnessError(f"layer_curves scores every layer. Omit layer=, which selects layer {source.site.layer}.")
    if not depth:
        raise BackboneError(f"No list of blocks was found in {source.name}, so it has no layers to score.")
    if reason := object_centricity.SCORE.find_unmet_requirement(opened_dataset.test):
        raise HarnessError(f"The AUC is undefined for this dataset: {reason}.")
    empty_result = create_empty_result(source.provenance, opened_dataset, settings, 0)
    processes.run_on_main(empty_result.id, lambda: check_writable(out))

    layer_sites = [FeatureSite(layer_index, tap).normalize_layer(depth) for layer_index in range(depth)]
    head_count = processes.run_on_all(empty_result.id, lambda: source.head_count)
    head_sites = [FeatureSite(None, "key" if tap == "tokens" else tap, head_index) for head_index in range(head_count)]
    features_by_site = source.prepare_extraction(
        opened_dataset.test, [AFFINITY_REDUCERS[anchor]], layer_sites + head_sites
    ).run()

    def score_and_save() -> LayerCurveRecord:
        aucs = [
            object_centricity.estimate_auc(opened_dataset.test, site_features.iter_affinity_maps(anchor), anchor)[0]
            for site_features in show_progress(features_by_site, "AUC", unit="map")
        ]
        curves = LayerCurveRecord(
            id=empty_result.id + LAYERS_SUFFIX,
            model=empty_result.model,
            dataset=empty_result.dataset,
            settings=empty_result.settings,
            run=empty_result.run,
            deviations=empty_result.list_deviations(
                object_centricity.SCORE.name, empty_result.get_current_definition(object_centricity.SCORE)
            ),
            layers=aucs[:depth],
            heads=aucs[depth:],
            differences_from_last=[auc.compute_difference(aucs[depth - 1]) for auc in aucs[: depth - 1]],
        )
        save_layer_curves(curves, out)
        return curves

    return LayerCurves(**vars(processes.run_on_main(empty_result.id, score_and_save)))
