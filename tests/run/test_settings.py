import argparse

import pytest

from mpsoftmax.run import settings
from mpsoftmax.run.config import RunConfig

# Written out, these would hold 2^60 values.
ALIASES = ", ".join(f"&a{level + 1} [*a{level}, *a{level}]" for level in range(60))


@pytest.fixture
def load(tmp_path):
    def load(text, *flags):
        file = tmp_path / "job.yaml"
        file.write_bytes(text.encode() if isinstance(text, str) else text)
        parser = argparse.ArgumentParser()
        settings.add_flags(parser, RunConfig)
        return settings.load(RunConfig, file, parser.parse_args(flags))

    return load


def test_flags_override_the_file_which_overrides_the_defaults(load):
    config = load("steps: 5\nlr: 0.5\nseed: 3\ncpu: true", "--lr", "0", "--no-cpu")
    assert config == RunConfig(steps=5, lr=0, seed=3, cpu=False)


def test_values_take_the_type_of_their_key_not_yamls(load):
    config = load("steps: 1_000\nweight_decay: 1e-4\noutput: 2024\nmilestones: 0.5\ncpu: Yes")
    assert config == RunConfig(
        steps=1000, weight_decay=1e-4, output="2024", milestones=(0.5,), cpu=True
    )


def test_a_flag_can_clear_a_value(load):
    config = load(
        "steps: 1\nclip_norm: 5\nmilestones: [0.5]", "--clip-norm", "none", "--milestones"
    )
    assert (config.clip_norm, config.milestones) == (None, ())


def test_a_length_flag_replaces_the_files_other_kind_of_length(load):
    assert load("steps: 5", "--epochs", "2") == RunConfig(epochs=2)
    assert load("epochs: 5", "--steps", "2") == RunConfig(steps=2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    text = "steps: 5\r\noutput: D:\\läufe\\a\r\n"
    assert load(text.encode(encoding)) == RunConfig(steps=5, output="D:\\läufe\\a")


def test_what_is_dumped_loads_back(load):
    config = RunConfig(epochs=0.5, output="a: b #é", milestones=(0.1, 0.7), weight_decay=1e-5)
    assert load(settings.dump(config)) == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps: 1\nbatchsize: 8", "line 2: unknown config key 'batchsize'; .*'batch_size'"),
        ("steps: 1\nsteps: 2", "line 2: steps is given twice"),
        ("steps: 1.5", "line 1: steps must be a whole number, got '1.5'"),
        ("steps: 0", "steps must be at least 1, got 0"),
        ("steps: 1\nlr: 0,1", "lr must be a number, got '0,1'"),
        ("steps: 1\nlr: nan", "lr must be a number, got 'nan'"),
        ("steps: 1\nlr:", "lr must be a number, got ''"),
        ("steps: 1\nlr: [1, 2]", "lr must be one value"),
        ("steps: 1\nwarmup: 500", "warmup must be at most 1, got 500"),
        ("steps: 1\nsample_rate: 0", "sample_rate must be above 0, got 0"),
        ("steps: 1\nengine: gpu", "one of auto, native, cuda, triton, got 'gpu'"),
        ("steps: 1\nepochs: 1", "either steps or epochs"),
        ("steps: 1\nformat_version: 2", "format version 2 needs a newer"),
        ("steps: !!python/object/apply:os.getpid []", "steps must be one value"),
        ("steps: [1", "not valid YAML"),
        ("- steps", "key: value"),
        pytest.param("#" * 70_000, "too large", id="large"),
        pytest.param("steps: " + "{a: " * 2000, "nested too deep", id="deep"),
        pytest.param(f"format_version: [&a0 [x], {ALIASES}]", "must be one value", id="aliases"),
        pytest.param(f"milestones: [&a0 [x], {ALIASES}]", "must be a flat list", id="in a list"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(load, text, message):
    with pytest.raises(ValueError, match=message):
        load(text)


def test_a_bad_flag_is_named(load):
    with pytest.raises(ValueError, match="--batch-size must be at least 1, got -4"):
        load("steps: 1", "--batch-size", "-4")


def test_packaged_configs_are_found_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("orl", "orl.yaml", "configs/orl.yaml"):
        assert settings.find_config(name) == settings.packaged_configs()["orl"]
    with pytest.raises(ValueError, match=r"'mine/orl.yaml' is neither a file nor one of .*ms1mv3"):
        settings.find_config("mine/orl.yaml")
