"""Write the generated part of a page of the manual."""

from pathlib import Path

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


def write_generated_sections(page_name: str, module_name: str, sections: dict[str, str]) -> None:
    """Replace the text after the marker of `benchmarks.{module_name}` with `sections`, which are keyed by title."""
    page_path = DOCS_DIRECTORY / page_name
    marker = f"<!-- Everything below is written by `python -m benchmarks.{module_name}`. -->"
    introduction = page_path.read_text(encoding="utf-8").split(marker)[0]
    generated_text = "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items())
    page_path.write_text(f"{introduction}{marker}\n{generated_text}", encoding="utf-8")
    print(f"Wrote {page_path}")
