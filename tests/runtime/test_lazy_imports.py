import sys

from ddre_cli.runtime.lazy_imports import import_with_lazy_submodules


def test_submodule_is_imported_on_first_use(tmp_path, monkeypatch):
    (package := tmp_path / "deferred").mkdir()
    (package / "__init__.py").write_text("import deferred.patches\nfrom deferred.costly import VALUE")
    (package / "patches.py").touch()
    (package / "costly.py").write_text("VALUE = 3")
    monkeypatch.syspath_prepend(tmp_path)
    import_with_lazy_submodules("deferred")
    assert "deferred.patches" in sys.modules and "deferred.costly" not in sys.modules
    assert sys.modules["deferred"].VALUE == 3
    assert sys.get_lazy_imports() == "normal" and sys.get_lazy_imports_filter() is None
