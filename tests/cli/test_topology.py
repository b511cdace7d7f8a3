from support.commands import QUICKSTART, autotune


def test_the_output_is_a_tree_and_a_cluster_file(tmp_path):
    described, printed = tmp_path / "described.yaml", tmp_path / "printed.yaml"
    described.write_text('{device: A2, racks: {"a\\e[2J\\nb": 2, c: 1}, nodes: 4}')
    text = autotune("topology", "--cluster", described).stdout
    assert "32 x Ascend910B3 on 4 node(s)" in text
    assert "├── rack c" in text and "└── no rack" in text and "\x1b" not in text
    printed.write_text(text)
    again = autotune("topology", "--cluster", printed).stdout
    assert again == text.replace("catalogue", "cluster file")


def test_json_shows_a_jobs_view_and_reads_back(tmp_path):
    shown = autotune("topology", QUICKSTART, "rl_config.actor_resource.num_npus=4", "--json")
    assert (shown.json["device"], shown.json["devices_per_node"]) == ("cpu", 4)
    saved = tmp_path / "cluster.json"
    saved.write_text(shown.stdout)
    again = autotune("topology", "--cluster", saved, "--json").json
    assert again | {"found": None} == shown.json | {"found": None}
