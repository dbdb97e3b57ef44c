"""What each job takes. These modules import nothing heavy, so that --help is instant."""
