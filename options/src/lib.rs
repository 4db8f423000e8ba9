//! The options of gpusafe, as flags and in GPUSAFE_OPTIONS.
