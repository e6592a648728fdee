"""What a given decision leads to in each scenario."""
