//! Declarations for librdmacm, loaded at run time.
