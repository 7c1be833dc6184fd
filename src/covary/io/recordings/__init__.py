"""Read EEG and MEG recordings."""
