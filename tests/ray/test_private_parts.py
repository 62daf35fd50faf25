"""`on_loopback` patches two private parts of Ray. These tests fail when a new Ray needs the patches looked at again.

They read Ray's source and start no node, so a failure contacts nothing.
"""

import re
from pathlib import Path
from unittest import mock

import pytest

from engine._ray.cluster import on_loopback

ray = pytest.importorskip("ray")


@pytest.fixture(scope="module")
def sources():
    """Return the code that a local node may run, by path. Ray's libraries and cloud launchers are left out."""
    root = Path(ray.__file__).parent
    paths = (path for part in ("_private", "_common", "dashboard") for path in (root / part).rglob("*.py"))
    return {str(path.relative_to(root)): path.read_text(errors="replace") for path in paths}


def callers_of(name, sources):
    call = re.compile(rf"^[^#\n]*(?<!def )\b{name}\(", re.MULTILINE)
    return {path for path, text in sources.items() if name in text and call.search(text)}


def test_a_node_takes_the_loopback_address_without_probing_for_another(sources):
    with on_loopback(), mock.patch("ray._private.services.node_ip_address_from_perspective") as probe:
        assert ray.util.get_node_ip_address() in ("127.0.0.1", "::1")
    assert not probe.called
    # tls_utils makes certificates for Ray's own tests.
    assert callers_of("node_ip_address_from_perspective", sources) == {"_private/services.py", "_common/tls_utils.py"}


def test_only_the_dashboard_process_asks_a_cloud_where_it_is(sources):
    assert callers_of("get_cloud_from_metadata_requests", sources) == {"_common/usage/usage_lib.py"}
    assert callers_of("get_cluster_config_to_report", sources) == {"dashboard/modules/usage_stats/usage_stats_head.py"}


def test_only_the_patched_method_starts_the_dashboard_process(sources):
    assert {path for path, text in sources.items() if '"dashboard.py"' in text} == {"_private/services.py"}
    assert callers_of("start_api_server", sources) == {"_private/node.py"}
    assert sources["_private/node.py"].count("services.start_api_server(") == 1


def test_ray_still_starts_that_process_with_the_dashboard_off(sources):
    """Once this fails, `include_dashboard=False` may be enough, and the patch can go."""
    assert "--modules-to-load=UsageStatsHead" in sources["_private/services.py"]


def test_no_other_code_names_a_metadata_service(sources):
    found = {path for path, text in sources.items() if re.search(r"169\.254\.|metadata\.google", text)}
    # NO_ACCELERATORS keeps a node from looking for a TPU.
    assert found == {"_common/usage/usage_lib.py", "_private/accelerators/tpu.py", "_private/test_utils.py"}
