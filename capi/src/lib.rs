//! The DAT 2.0 C library, libdat2.so.2.
