"""Convert exported responses to PsychoPy's file format."""

import csv
import itertools


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_psychopy(responses_path, directory):
    """Write one file per participant, adding an instruction row, a practice trial and a trial without a response."""
    directory.mkdir()
    for participant_id, group in itertools.groupby(read_rows(responses_path), lambda row: row["participant"]):
        rows = list(group)[::-1]
        lines = ["trial_id,welcome.rt,key_resp.corr,key_resp.rt,participant,", f",4.2,,,P{participant_id},"]
        lines += [f"practice,,1,1.5,P{participant_id},", f"{rows[0]['trial_id']},,0,None,P{participant_id},"]
        lines += [f"{row['trial_id']},,1,{float(row['rt']) / 1000},P{participant_id}," for row in rows]
        (directory / f"P{participant_id}_task.csv").write_text("\r\n".join(lines), encoding="utf-8-sig", newline="")
