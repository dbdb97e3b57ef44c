"""Writing models and their predictions in other programs' formats."""
