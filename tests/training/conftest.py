import pytest

from tests.training.runs import write_pairs, write_recipe


@pytest.fixture
def recipe(tmp_path):
    """recipe.yml and its data, in the working directory."""
    write_pairs(tmp_path / "train", 7)
    write_pairs(tmp_path / "val", 3, side=24)
    return write_recipe(tmp_path / "recipe.yml")


@pytest.fixture
def train(haat, recipe):
    def run(*overrides, resume=False, fails=None):
        flags = ["--auto_resume"] * resume + ["--force_yml", *overrides] * bool(overrides)
        return haat("train", "-opt", recipe, *flags, fails=fails)

    return run
