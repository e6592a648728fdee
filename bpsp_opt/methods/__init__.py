"""Decision methods: where posteriors meet programs."""
