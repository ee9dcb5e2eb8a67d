//! Types and constants of the DAT 2.0 C interface.
