//! Findings and summaries of gpusafe, as text, JSON and SARIF.
