//! An in-process DAT fabric with injected faults and a test clock.
