"""Dynamic evaluation (Mikolov et al., 2010; Krause et al., 2018): a model learns from what it scored."""
