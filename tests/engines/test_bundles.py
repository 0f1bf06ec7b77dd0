import os

import pytest

from gateline.config import load_config
from gateline.core.errors import ConfigError
from gateline.core.settings import PolicySettings
from gateline.engines import PolicyError, pack_path, read_bundle

RULES = b"package gateline\n\ndecision := 1\n"


def write_and_read_bundle(root, files, engine="opa"):
    for name, content in files.items():
        file = root / "policy" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    return read_bundle(PolicySettings(engine), root)


def test_bom_crlf_tests_and_hidden_files_do_not_change_the_hash(tmp_path):
    clean = write_and_read_bundle(tmp_path / "a", {"p.rego": RULES, "lib/data.json": b"{\n}"})
    extras = dict.fromkeys(["p_test.rego", "cases.toml", ".p.rego", ".git/x.rego", "README.md"], b"test_x")
    windows_files = {
        "p.rego": b"\xef\xbb\xbf" + RULES.replace(b"\n", b"\r\n"),
        "lib/data.json": b"{\r\n}",
        **extras,
    }
    assert list(clean.files) == ["lib/data.json", "p.rego"]
    assert write_and_read_bundle(tmp_path / "b", windows_files).version == clean.version
    assert write_and_read_bundle(tmp_path / "b", {"lib/data.json": b'{"a": 1}'}).version != clean.version


def test_symlinked_directory_is_part_of_the_bundle(tmp_path):
    write_and_read_bundle(tmp_path / "common", {"deny.rego": RULES})
    write_and_read_bundle(tmp_path, {"p.rego": RULES})
    (tmp_path / "policy/lib").symlink_to(tmp_path / "common/policy")
    assert list(write_and_read_bundle(tmp_path, {}).files) == ["lib/deny.rego", "p.rego"]


@pytest.mark.parametrize(
    ("files", "engine", "cause"),
    [
        ({}, "opa", "cannot read the policy"),
        ({"p.rego": RULES}, "cedar", "no .cedar file"),
        ({"p.rego": RULES}, "opal", "unknown policy engine"),
        ({"p.rego": RULES.decode().encode("utf-16")}, "opa", "not UTF-8"),
        ({"p.rego": RULES, "data.yaml": b"a: 1"}, "opa", "data.json"),
        ({"p.rego": RULES, "blocked.json": b"[]"}, "opa", "blocked.json would not be loaded"),
        ({"p.rego": RULES, "lib/blocked.yaml": b"[]"}, "rego", "lib/blocked.yaml would not be loaded"),
        ({"p.rego": RULES, "blocked.txt": b"mallory"}, "opa", "blocked.txt would not be loaded"),
        ({"p.rego": RULES, "deny.REGO": RULES}, "opa", "deny.REGO would not be loaded"),
        ({"p.rego": RULES, "deny.cedar": b""}, "opa", "deny.cedar would not be loaded"),
        ({"p.rego": RULES, "means_test.rego": RULES}, "opa", "means_test.rego .* no test_ rule"),
        ({"p.rego": RULES, "data.json": b'{"a": {"deny": [1], "deny": []}}'}, "opa", "'deny' appears 2"),
        ({"p.cedar": b"", "data.json": b"{}"}, "cedar", "data.json would not be loaded"),
        ({"p.cedar": b"", "entities.json": b"[]"}, "cedar", "entities.json would not be loaded"),
        ({"p.cedar": b"", "deny.rego": RULES}, "cedar", "deny.rego would not be loaded"),
        ({"p.rego": b"#" * (4 * 2**20 + 1)}, "opa", "larger than"),
    ],
)
def test_unreadable_policy_is_refused_with_the_cause(tmp_path, files, engine, cause):
    with pytest.raises(PolicyError, match=cause):
        write_and_read_bundle(tmp_path, files, engine)


def test_the_size_limit_is_on_all_files_together_and_a_huge_one_is_not_read(tmp_path):
    half_limit_content = b"package a\n".ljust(2 * 2**20, b"#")
    assert (
        len(
            write_and_read_bundle(
                tmp_path, {"a.rego": half_limit_content, "b.rego": half_limit_content}
            ).files
        )
        == 2
    )
    with pytest.raises(PolicyError, match="larger than 4 MiB"):
        write_and_read_bundle(tmp_path, {"data.json": b"1"})
    # Sparse, so it uses no disk space. It is also invalid UTF-8, so reading it would give another error.
    (oversized_file := tmp_path / "policy/data.json").write_bytes(b"\xff")
    os.truncate(oversized_file, 2**30)
    with pytest.raises(PolicyError, match="larger than 4 MiB"):
        write_and_read_bundle(tmp_path, {})


def test_data_beside_a_single_rules_file_is_refused(tmp_path):
    write_and_read_bundle(tmp_path, {"p.rego": RULES, "data.json": b"{}"})
    with pytest.raises(PolicyError, match=r"data\.json would not be loaded"):
        read_bundle(PolicySettings("opa", tmp_path / "policy/p.rego"), tmp_path)


@pytest.mark.parametrize("table", ["[policy]", "[tenants.acme.policy]", "[tenant_defaults.policy]"])
def test_policy_directory_that_no_table_uses_is_refused(tmp_path, table):
    write_and_read_bundle(tmp_path, {"p.rego": RULES})
    (config_file := tmp_path / "gateline.toml").write_text("[tenants.globex]")
    with pytest.raises(ConfigError, match=r"no \[policy\] table"):
        load_config(config_file)
    config_file.write_text(table)
    load_config(config_file)


def test_unknown_pack_lists_the_known_ones():
    with pytest.raises(PolicyError, match="finance or tiers"):
        pack_path("..")
