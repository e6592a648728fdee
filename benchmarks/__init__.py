"""bpsp_opt against the usual pipelines. Run: python -m benchmarks"""
