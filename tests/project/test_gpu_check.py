import json

from tests.support import ROOT, python


def test_the_gpu_checks_logic_runs_on_the_cpu(tiny):
    done = python(ROOT / "benchmarks" / "gpu_check.py", "--model", tiny, "--length", 128, "--memory", "16MiB")
    result = json.loads(done.stdout)
    assert (result["ok"], result["device"]["platform"]) == (True, "cpu"), result
    assert result["steps"]["runs: default"]["observed_bytes"]["resident memory"] > 0
    assert result["steps"]["stored executable loads"] == {"ok": True, "compiles": 0}
    assert result["steps"]["an unchanged program hits the cache"] == {"ok": True, "misses": []}
    assert result["steps"]["speed"]["tokens_per_second"] > 0
    assert result["steps"]["speed"]["decoding_bytes_per_second"] > 0
