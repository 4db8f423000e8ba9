//! Cheap capture and later symbolisation of host call stacks.
