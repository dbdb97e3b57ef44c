"""Writing models in other programs' formats."""
