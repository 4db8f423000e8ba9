//! Placement of GPU allocations behind guard pages.
