import re
from pathlib import Path

import nbformat
from nbclient import NotebookClient

TOUR = Path(__file__).parents[2] / "docs" / "tour.ipynb"


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def test_the_tour_is_stored_without_outputs():
    cells = code_cells(nbformat.read(TOUR, 4))
    assert cells and not any(cell.outputs or cell.execution_count or cell.metadata for cell in cells)


def test_the_tour_runs_and_shows_what_it_says(tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(TOUR, 4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    shown = [output.get("data", {}) for output in outputs]
    printed = "".join(output.text for output in outputs if output.get("name") == "stdout")

    assert not [output.text for output in outputs if "Warning" in output.get("text", "")]
    assert sum("image/png" in data for data in shown) == 8
    assert sum('class="dask-lda"' in data.get("text/html", "") for data in shown) == 2
    assert "w = [0.9088 0.4173], λ = 7.6254" in printed
    *_, svm, cube, linear, kernel = map(float, re.findall(r"([\d.]+)%", printed))
    assert svm > 93 and cube > 90 and linear < 60 and kernel > 98
