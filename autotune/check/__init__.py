"""Memory regression checks: cases, baselines, verdicts and reports."""
