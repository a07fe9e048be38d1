"""Write the tables of `two-dot reproduce --quick` to docs/leaderboard.md."""

import argparse
from dataclasses import replace

import harness
from benchmarks.support.pages import write_generated_sections


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset")
    parser.add_argument("--out", default="results/leaderboard")
    reproduction = harness.reproduce(quick=True, dtype="float32", **vars(parser.parse_args()))
    # The error messages describe one machine's access to the Hub, so the page omits them.
    tables = replace(reproduction, errors={}).render("markdown")
    write_generated_sections("leaderboard.md", "leaderboard", {"The table": tables})


if __name__ == "__main__":
    main()
