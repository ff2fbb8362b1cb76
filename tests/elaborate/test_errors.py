"""Wrong programs, each followed by its report in `#>` lines. `--update-messages` stores the present ones."""

from pathlib import Path

import pytest

import pgmlang

FOLDER = Path(__file__).parent / "errors"


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.pgm")), ids=lambda path: path.stem)
def test_report(path, request, tmp_path, monkeypatch):
    program, _, _ = (stored := path.read_text(encoding="utf-8")).partition("\n#>")
    monkeypatch.chdir(tmp_path)
    Path(path.name).write_text(program, encoding="utf-8")
    with pytest.raises(pgmlang.Error) as caught:
        pgmlang.load(path.name)
    assert all(error.span and error.hint for error in [caught.value, *caught.value.others])

    found = program + "\n" + "".join(f"#> {line}".rstrip() + "\n" for line in str(caught.value).split("\n"))
    if request.config.getoption("--update-messages"):
        path.write_text(found, encoding="utf-8")
    else:
        assert found == stored
