"""Speed, memory and device checks. Run each as `python -m benchmarks.NAME`."""
