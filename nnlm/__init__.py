"""A trainer of FSMN, recurrent and NCE language and speech models."""
