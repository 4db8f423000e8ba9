//! libgpusafe.so, the preloaded runtime of gpusafe.
