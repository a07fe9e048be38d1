"""Read the participants' errors from the study's raw log, which has one row for each showing of a trial."""

from collections import defaultdict
from pathlib import Path

from dataset_builder.errors import DatasetError
from dataset_builder.spreadsheet import normalize_heading, normalize_id, read_sheet
from dataset_builder.trials import LABEL_WORDS

from .tables import TrialTable

Correctness = dict[int | None, list[bool | None]]  # by table row index, with one entry for each participant

ANSWER_BUTTONS = ("6", "7")  # any other value means that the gaze left the dot
LABEL_COLUMNS = ("same_diff", "same_different")  # in the published log, and in an earlier export
COLUMNS = ("recording_session_label", "img_id", "close_far", "rt_event_button_id", "same_button", "reaction_time")


def read_correctness(path: Path, table: TrialTable) -> Correctness:
    """Return whether each answer was correct. It is None without an answer, and for a participant that the log lacks.

    The study showed one image that is not in `table`, so answers to other trials are ignored.

    Raises:
        DatasetError: The log cannot be read, or a participant's correct times differ from those in `table`.
    """
    sheet = read_sheet(path, key_headings=COLUMNS[0])
    label_column = next((name for name in LABEL_COLUMNS if name in sheet.header), LABEL_COLUMNS[0])
    participant_indices = {name: index for index, name in enumerate(table.participants)}
    answers: dict[tuple[object, ...], list[tuple[bool, str]]] = defaultdict(list)
    for cells in zip(*map(sheet.get_column, ("trial_type", label_column, *COLUMNS)), strict=True):
        trial_type, label, participant, image_id, distance, button, same_button, rt_ms = (
            normalize_id(cell).lower() for cell in cells
        )
        index = participant_indices.get(normalize_heading(participant))
        if trial_type == "exp" and index is not None and button in ANSWER_BUTTONS:
            is_same = LABEL_WORDS.get(label)
            answers[index, image_id, is_same, distance].append(((button == same_button) == is_same, rt_ms))
    if not (logged_indices := {key[0] for key in answers}):
        raise DatasetError(f"{path} has no answers of the test table's participants.")

    correctness: Correctness = {}
    for row in table.rows:
        trial, values = row.trial, []
        for index, table_rt_ms in enumerate(trial.rt_ms or ()):
            trial_answers = answers.get((index, str(row.image_id), trial.is_same, trial.distance), [])
            logged_rts_ms = [rt_ms for is_correct, rt_ms in trial_answers if is_correct]
            expected_rts_ms = [] if table_rt_ms is None else [f"{table_rt_ms:.0f}"]
            if index in logged_indices and logged_rts_ms != expected_rts_ms:
                raise DatasetError(
                    f"{path} disagrees with the test table: participant {index} on image {row.image_id} has the "
                    f"correct times [{', '.join(logged_rts_ms)}], expected [{', '.join(expected_rts_ms)}]."
                )
            values.append(trial_answers[0][0] if trial_answers else None)
        correctness[trial.table_row_index] = values
    return correctness
