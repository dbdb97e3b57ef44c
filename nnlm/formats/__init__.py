"""Other programs' file formats, each with its reader beside its writer."""
